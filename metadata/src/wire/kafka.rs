//! The records and commands of groups with Kafka members.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tidelog_proto::{Error, GroupId, MemberId, NodeId, Offset, PartitionId, Result};

use super::pb::kafka_command::Command as Kind;
use super::{pb, required};
use crate::{KafkaCommand, Note, Roster, Seat};

impl From<&Roster> for pb::Roster {
    fn from(roster: &Roster) -> Self {
        let seats = roster.seats.iter().map(|(id, seat)| {
            let protocols =
                seat.protocols.iter().cloned().map(|(name, subscription)| pb::Protocol { name, subscription });
            pb::Seat {
                member: id.0,
                instance: seat.instance.clone(),
                client: seat.client.clone(),
                session_timeout_ms: seat.session_timeout.as_millis() as u64,
                rebalance_timeout_ms: seat.rebalance_timeout.as_millis() as u64,
                protocols: protocols.collect(),
                assignment: seat.assignment.clone(),
            }
        });
        Self {
            token: roster.token,
            coordinator: roster.coordinator.0,
            generation: roster.generation,
            rebalancing: roster.is_rebalancing,
            protocol_type: roster.protocol_type.clone(),
            protocol: roster.protocol.clone(),
            leader: roster.leader.0,
            seats: seats.collect(),
        }
    }
}

impl From<pb::Roster> for Roster {
    /// Bytes are copied, or the catalog would keep the buffers alive that they have arrived in.
    fn from(wire: pb::Roster) -> Self {
        let seats = wire.seats.into_iter().map(|wire| {
            let protocols = wire.protocols.into_iter().map(|it| (it.name, Bytes::copy_from_slice(&it.subscription)));
            let seat = Seat {
                instance: wire.instance,
                client: wire.client,
                session_timeout: Duration::from_millis(wire.session_timeout_ms),
                rebalance_timeout: Duration::from_millis(wire.rebalance_timeout_ms),
                protocols: protocols.collect(),
                assignment: Bytes::copy_from_slice(&wire.assignment),
            };
            (MemberId(wire.member), seat)
        });
        Self {
            token: wire.token,
            coordinator: NodeId(wire.coordinator),
            generation: wire.generation,
            is_rebalancing: wire.rebalancing,
            protocol_type: wire.protocol_type,
            protocol: wire.protocol,
            leader: MemberId(wire.leader),
            seats: seats.collect(),
        }
    }
}

impl From<Note> for pb::Note {
    fn from(Note { offset, text }: Note) -> Self {
        Self { offset: offset.0, text: text.to_string() }
    }
}

impl From<pb::Note> for Note {
    fn from(pb::Note { offset, text }: pb::Note) -> Self {
        Self { offset: Offset(offset), text: text.into() }
    }
}

impl From<KafkaCommand> for pb::KafkaCommand {
    fn from(command: KafkaCommand) -> Self {
        let kind = match command {
            KafkaCommand::Record { group, replaces, roster, holdings } => {
                let holdings = holdings.into_iter().map(|(member, partitions)| pb::Holding {
                    member: member.0,
                    partitions: partitions.into_iter().map(|id| id.0).collect(),
                });
                Kind::Record(pb::RecordRoster {
                    group,
                    replaces,
                    roster: Some((&*roster).into()),
                    holdings: holdings.collect(),
                })
            }
            KafkaCommand::Commit { group, by, notes } => Kind::Commit(pb::CommitFromKafka {
                group,
                member: by.map(|(member, _)| member.0),
                generation: by.map_or(0, |(_, generation)| generation),
                notes: notes.into_iter().map(|(partition, note)| (partition.0, note.into())).collect(),
            }),
            KafkaCommand::DeleteOffsets { group, partitions } => Kind::DeleteOffsets(pb::DeleteOffsets {
                group: group.0,
                partitions: partitions.into_iter().map(|id| id.0).collect(),
            }),
        };
        Self { command: Some(kind) }
    }
}

impl TryFrom<pb::KafkaCommand> for KafkaCommand {
    type Error = Error;

    fn try_from(wire: pb::KafkaCommand) -> Result<Self> {
        let ids = |partitions: Vec<u64>| partitions.into_iter().map(PartitionId).collect();
        Ok(match required("command", wire.command)? {
            Kind::Record(pb::RecordRoster { group, replaces, roster, holdings }) => Self::Record {
                group,
                replaces,
                roster: Arc::new(required("roster", roster)?.into()),
                holdings: holdings.into_iter().map(|held| (MemberId(held.member), ids(held.partitions))).collect(),
            },
            Kind::Commit(pb::CommitFromKafka { group, member, generation, notes }) => Self::Commit {
                group,
                by: member.map(|member| (MemberId(member), generation)),
                notes: notes.into_iter().map(|(partition, note)| (PartitionId(partition), note.into())).collect(),
            },
            Kind::DeleteOffsets(pb::DeleteOffsets { group, partitions }) => {
                Self::DeleteOffsets { group: GroupId(group), partitions: ids(partitions) }
            }
        })
    }
}
