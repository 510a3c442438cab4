//! The records and commands of groups with Kafka members.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tidelog_proto::{GroupId, MemberId, NodeId, PartitionId, Result};

use super::mapping::{by_fields, by_functions};
use super::pb::kafka_command::Command as Kind;
use super::{Wire, pb, required};
use crate::{KafkaCommand, KafkaEdit, KafkaTerms, Note, Roster, Seat};

impl Wire<pb::Roster> for Roster {
    fn to_wire(self) -> pb::Roster {
        let seats = self.seats.iter().map(|(id, seat)| {
            let protocols =
                seat.protocols.iter().cloned().map(|(name, subscription)| pb::Protocol { name, subscription });
            pb::Seat {
                member: id.0,
                instance: seat.instance.clone(),
                client: seat.client.clone(),
                host: seat.host.clone(),
                session_timeout_ms: seat.session_timeout.as_millis() as u64,
                rebalance_timeout_ms: seat.rebalance_timeout.as_millis() as u64,
                protocols: protocols.collect(),
                assignment: seat.assignment.clone(),
            }
        });
        pb::Roster {
            token: self.token,
            coordinator: self.coordinator.0,
            generation: self.generation,
            rebalancing: self.is_rebalancing,
            protocol_type: self.protocol_type,
            protocol: self.protocol,
            leader: self.leader.0,
            seats: seats.collect(),
        }
    }

    /// Bytes are copied, or the catalog would keep the buffers alive that they have arrived in.
    fn from_wire(wire: pb::Roster, _: &str) -> Result<Self> {
        let seats = wire.seats.into_iter().map(|wire| {
            let protocols = wire.protocols.into_iter().map(|it| (it.name, Bytes::copy_from_slice(&it.subscription)));
            let seat = Seat {
                instance: wire.instance,
                client: wire.client,
                host: wire.host,
                session_timeout: Duration::from_millis(wire.session_timeout_ms),
                rebalance_timeout: Duration::from_millis(wire.rebalance_timeout_ms),
                protocols: protocols.collect(),
                assignment: Bytes::copy_from_slice(&wire.assignment),
            };
            (MemberId(wire.member), seat)
        });
        Ok(Self {
            token: wire.token,
            coordinator: NodeId(wire.coordinator),
            generation: wire.generation,
            is_rebalancing: wire.rebalancing,
            protocol_type: wire.protocol_type,
            protocol: wire.protocol,
            leader: MemberId(wire.leader),
            seats: seats.collect(),
        })
    }
}

by_fields! {
    Note = Note { offset, text, leader_epoch }
    KafkaTerms = KafkaTerms { id, host, rack, is_classic as classic, wants_ranges, topic_names, pattern }
}

by_functions! {
    [Arc<str>] = [String]: |text| text.to_string(), |text, _| Ok(text.into());
    [BTreeSet<String>] = [Vec<String>]: |all| Vec::from_iter(all), |all, _| Ok(Self::from_iter(all));
    [BTreeMap<String, String>] = [BTreeMap<String, String>]: |all| all, |all, _| Ok(all);
    [KafkaEdit] = [Option<pb::KafkaEdit>]:
        |KafkaEdit { set, removed }| Some(pb::KafkaEdit { set, removed: removed.to_wire() }),
        |wire, _| Ok(wire.map(|it| Self { set: it.set, removed: BTreeSet::from_iter(it.removed) }).unwrap_or_default());
}

impl Wire<pb::KafkaCommand> for KafkaCommand {
    fn to_wire(self) -> pb::KafkaCommand {
        let kind = match self {
            KafkaCommand::Record { group, replaces, roster, holdings } => {
                let holdings = holdings
                    .into_iter()
                    .map(|(member, partitions)| pb::Holding { member: member.0, partitions: partitions.to_wire() });
                Kind::Record(pb::RecordRoster {
                    group,
                    replaces,
                    roster: Some(roster.to_wire()),
                    holdings: holdings.collect(),
                })
            }
            KafkaCommand::Commit { group, by, notes } => Kind::Commit(pb::CommitFromKafka {
                group,
                member: by.map(|(member, _)| member.0),
                generation: by.map_or(0, |(_, generation)| generation),
                notes: notes.to_wire(),
            }),
            KafkaCommand::DeleteOffsets { group, partitions } => {
                Kind::DeleteOffsets(pb::DeleteOffsets { group: group.0, partitions: partitions.to_wire() })
            }
            KafkaCommand::Enrol { group, member, terms, attachment, is_joining } => {
                let (member, terms, attachment) = (member.0, terms.to_wire(), attachment.to_wire());
                Kind::Enrol(pb::EnrolMember { group, member, terms, attachment, is_joining })
            }
            KafkaCommand::Convert { group, replaces, terms } => {
                Kind::Convert(pb::ConvertRoster { group: group.0, replaces, terms: terms.to_wire() })
            }
        };
        pb::KafkaCommand { command: Some(kind) }
    }

    fn from_wire(wire: pb::KafkaCommand, _: &str) -> Result<Self> {
        let ids = |partitions: Vec<u64>| partitions.into_iter().map(PartitionId).collect();
        Ok(match required("command", wire.command)? {
            Kind::Record(pb::RecordRoster { group, replaces, roster, holdings }) => Self::Record {
                group,
                replaces,
                roster: Wire::from_wire(required("roster", roster)?, "roster")?,
                holdings: holdings.into_iter().map(|held| (MemberId(held.member), ids(held.partitions))).collect(),
            },
            Kind::Commit(pb::CommitFromKafka { group, member, generation, notes }) => Self::Commit {
                group,
                by: member.map(|member| (MemberId(member), generation)),
                notes: Wire::from_wire(notes, "notes")?,
            },
            Kind::DeleteOffsets(pb::DeleteOffsets { group, partitions }) => {
                Self::DeleteOffsets { group: GroupId(group), partitions: ids(partitions) }
            }
            Kind::Enrol(pb::EnrolMember { group, member, terms, attachment, is_joining }) => Self::Enrol {
                group,
                member: MemberId(member),
                terms: Wire::from_wire(terms, "terms")?,
                attachment: Wire::from_wire(attachment, "attachment")?,
                is_joining,
            },
            Kind::Convert(pb::ConvertRoster { group, replaces, terms }) => {
                Self::Convert { group: GroupId(group), replaces, terms: Wire::from_wire(terms, "terms")? }
            }
        })
    }
}
