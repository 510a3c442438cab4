//! Registrations, reports and the leader's status.

use tidelog_proto::{Error, NodeId, Release, Result};

use super::{pb, required};
use crate::{Member, NodeRole, Registration, Report, Status};

impl From<Registration> for pb::Registration {
    fn from(Registration { id, role, address, client_address, kafka_address, zone, release }: Registration) -> Self {
        let role = match role {
            NodeRole::Broker => pb::NodeRole::Broker,
            NodeRole::Bookie => pb::NodeRole::Bookie,
        };
        let release = release_to_wire(release);
        Self { id: id.0, role: role.into(), address, client_address, kafka_address, zone, release }
    }
}

impl TryFrom<pb::Registration> for Registration {
    type Error = Error;

    fn try_from(wire: pb::Registration) -> Result<Self> {
        let role = match wire.role() {
            pb::NodeRole::Broker => NodeRole::Broker,
            pb::NodeRole::Bookie => NodeRole::Bookie,
            pb::NodeRole::Unspecified => required("role", None)?,
        };
        let pb::Registration { id, address, client_address, kafka_address, zone, release, .. } = wire;
        Ok(Self {
            id: NodeId(id),
            role,
            address,
            client_address,
            kafka_address,
            zone,
            release: release_from_wire(release),
        })
    }
}

pub(crate) fn release_to_wire(Release { version, format }: Release) -> Option<pb::NodeRelease> {
    Some(pb::NodeRelease { version, format })
}

pub(crate) fn release_from_wire(wire: Option<pb::NodeRelease>) -> Release {
    wire.map(|pb::NodeRelease { version, format }| Release { version, format }).unwrap_or_default()
}

impl From<Report> for pb::Report {
    fn from(Report { writable, used_bytes, free_bytes, reserve_bytes, missing_copies, progress }: Report) -> Self {
        Self { writable, used_bytes, free_bytes, reserve_bytes, missing_copies, progress }
    }
}

impl From<pb::Report> for Report {
    fn from(
        pb::Report { writable, used_bytes, free_bytes, reserve_bytes, missing_copies, progress }: pb::Report,
    ) -> Self {
        Self { writable, used_bytes, free_bytes, reserve_bytes, missing_copies, progress }
    }
}

impl From<Status> for pb::GetStatusResponse {
    fn from(status: Status) -> Self {
        let member = |Member { id, address, leader, up, voter, version }| pb::MemberStatus {
            id,
            address,
            leader,
            up,
            voter,
            version,
        };
        Self {
            members: status.members.into_iter().map(member).collect(),
            reports: status.reports.into_iter().map(|(id, report)| (id.0, report.into())).collect(),
        }
    }
}

impl From<pb::GetStatusResponse> for Status {
    fn from(wire: pb::GetStatusResponse) -> Self {
        let member = |pb::MemberStatus { id, address, leader, up, voter, version }| Member {
            id,
            address,
            leader,
            up,
            voter,
            version,
        };
        Self {
            members: wire.members.into_iter().map(member).collect(),
            reports: wire.reports.into_iter().map(|(id, report)| (NodeId(id), report.into())).collect(),
        }
    }
}
