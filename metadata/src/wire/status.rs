//! Registrations, reports and the leader's status.

use tidelog_proto::Release;

use super::mapping::{by_fields, by_functions};
use super::{pb, required};
use crate::{Member, NodeRole, Registration, Report, Snapshots, Status};

by_fields! {
    Registration = Registration { id, role, address, client_address, kafka_address, zone, release }
    Report = Report { writable, used_bytes, free_bytes, reserve_bytes, missing_copies, progress }
    Member = MemberStatus { id, address, leader, up, voter, version }
    Snapshots = Snapshots { age_ms, overdue_ms, problem }
    Status = GetStatusResponse { members, reports, snapshots }
}

by_functions! {
    [NodeRole] = [i32]:
        |role| match role {
            Self::Broker => pb::NodeRole::Broker.into(),
            Self::Bookie => pb::NodeRole::Bookie.into(),
        },
        |wire, field| match wire.try_into() {
            Ok(pb::NodeRole::Broker) => Ok(Self::Broker),
            Ok(pb::NodeRole::Bookie) => Ok(Self::Bookie),
            Ok(pb::NodeRole::Unspecified) | Err(_) => required(field, None),
        };
    [Release] = [Option<pb::NodeRelease>]:
        |Self { version, format }| Some(pb::NodeRelease { version, format }),
        |wire, _| Ok(wire.map(|pb::NodeRelease { version, format }| Self { version, format }).unwrap_or_default());
}
