//! The records and commands of groups.

use std::collections::BTreeMap;
use std::time::Duration;

use tidelog_proto::{Error, GroupId, MemberId, NodeId, Offset, PartitionId, Result, TopicId};

use super::pb::group_command::Command as Kind;
use super::{pb, required};
use crate::{Attachment, Group, GroupCommand, GroupMember, MemberKey, Offsets, Terms};

pub(super) fn key_to_wire((group, member): MemberKey) -> pb::MemberKey {
    pb::MemberKey { group: group.0, member: member.0 }
}

pub(super) fn key_from_wire(wire: Option<pb::MemberKey>) -> Result<MemberKey> {
    required("key", wire).map(|key| (GroupId(key.group), MemberId(key.member)))
}

pub(super) fn offsets_to_wire(offsets: Offsets) -> BTreeMap<u64, u64> {
    offsets.into_iter().map(|(partition, offset)| (partition.0, offset.0)).collect()
}

pub(super) fn offsets_from_wire(wire: BTreeMap<u64, u64>) -> Offsets {
    wire.into_iter().map(|(partition, offset)| (PartitionId(partition), Offset(offset))).collect()
}

impl From<&Group> for pb::Group {
    fn from(group: &Group) -> Self {
        Self { id: group.id.0, name: group.name.clone() }
    }
}

impl From<pb::Group> for Group {
    fn from(wire: pb::Group) -> Self {
        Self { id: GroupId(wire.id), name: wire.name }
    }
}

impl From<Attachment> for pb::Attachment {
    fn from(Attachment { broker, token }: Attachment) -> Self {
        Self { broker: broker.0, token }
    }
}

impl From<pb::Attachment> for Attachment {
    fn from(pb::Attachment { broker, token }: pb::Attachment) -> Self {
        Self { broker: NodeId(broker), token }
    }
}

impl From<Terms> for pb::Terms {
    fn from(terms: Terms) -> Self {
        Self {
            instance: terms.instance,
            label: terms.label,
            topics: terms.topics.into_iter().map(|topic| topic.0).collect(),
            session_timeout_ms: terms.session_timeout.as_millis() as u64,
            processing_timeout_ms: terms.processing_timeout.as_millis() as u64,
        }
    }
}

impl From<pb::Terms> for Terms {
    fn from(wire: pb::Terms) -> Self {
        Self {
            instance: wire.instance,
            label: wire.label,
            topics: wire.topics.into_iter().map(TopicId).collect(),
            session_timeout: Duration::from_millis(wire.session_timeout_ms),
            processing_timeout: Duration::from_millis(wire.processing_timeout_ms),
        }
    }
}

impl From<&GroupMember> for pb::GroupMember {
    fn from(member: &GroupMember) -> Self {
        Self {
            key: Some(key_to_wire(member.key)),
            terms: Some(member.terms.clone().into()),
            attachment: member.attachment.map(Into::into),
            assignment: member.assignment,
            assigned: member.assigned.iter().map(|partition| partition.0).collect(),
            revoked: member.revoked.iter().map(|(partition, assignment)| (partition.0, *assignment)).collect(),
        }
    }
}

impl TryFrom<pb::GroupMember> for GroupMember {
    type Error = Error;

    fn try_from(wire: pb::GroupMember) -> Result<Self> {
        Ok(Self {
            key: key_from_wire(wire.key)?,
            terms: required("terms", wire.terms)?.into(),
            attachment: wire.attachment.map(Into::into),
            assignment: wire.assignment,
            assigned: wire.assigned.into_iter().map(PartitionId).collect(),
            revoked: wire.revoked.into_iter().map(|(partition, number)| (PartitionId(partition), number)).collect(),
        })
    }
}

impl From<GroupCommand> for pb::GroupCommand {
    fn from(command: GroupCommand) -> Self {
        let attached = |key, attachment: Attachment| pb::AttachMember {
            key: Some(key_to_wire(key)),
            attachment: Some(attachment.into()),
        };
        let kind = match command {
            GroupCommand::Join { group, member, replaces, terms, attachment, offsets } => Kind::Join(pb::JoinGroup {
                group,
                member: member.0,
                replaces: replaces.map_or(0, |member| member.0),
                terms: Some(terms.into()),
                attachment: Some(attachment.into()),
                offsets: offsets_to_wire(offsets),
            }),
            GroupCommand::Attach { key, attachment } => Kind::Attach(attached(key, attachment)),
            GroupCommand::Detach { key, attachment } => Kind::Detach(attached(key, attachment)),
            GroupCommand::Leave { key, attachment } => Kind::Leave(attached(key, attachment)),
            GroupCommand::Commit { key, offsets } => {
                Kind::Commit(pb::CommitAsMember { key: Some(key_to_wire(key)), offsets: offsets_to_wire(offsets) })
            }
            GroupCommand::Accept { key, assignment } => {
                Kind::Accept(pb::AcceptAssignment { key: Some(key_to_wire(key)), assignment })
            }
            GroupCommand::SetOffsets { group, offsets } => {
                Kind::SetOffsets(pb::SetOffsets { group, offsets: offsets_to_wire(offsets) })
            }
            GroupCommand::Delete { group } => Kind::Delete(group.0),
        };
        Self { command: Some(kind) }
    }
}

impl TryFrom<pb::GroupCommand> for GroupCommand {
    type Error = Error;

    fn try_from(wire: pb::GroupCommand) -> Result<Self> {
        let stream = |wire: Option<pb::Attachment>| required("attachment", wire).map(Attachment::from);
        Ok(match required("command", wire.command)? {
            Kind::Join(join) => Self::Join {
                group: join.group,
                member: MemberId(join.member),
                replaces: (join.replaces != 0).then_some(MemberId(join.replaces)),
                terms: required("terms", join.terms)?.into(),
                attachment: stream(join.attachment)?,
                offsets: offsets_from_wire(join.offsets),
            },
            Kind::Attach(wire) => Self::Attach { key: key_from_wire(wire.key)?, attachment: stream(wire.attachment)? },
            Kind::Detach(wire) => Self::Detach { key: key_from_wire(wire.key)?, attachment: stream(wire.attachment)? },
            Kind::Leave(wire) => Self::Leave { key: key_from_wire(wire.key)?, attachment: stream(wire.attachment)? },
            Kind::Commit(wire) => {
                Self::Commit { key: key_from_wire(wire.key)?, offsets: offsets_from_wire(wire.offsets) }
            }
            Kind::Accept(wire) => Self::Accept { key: key_from_wire(wire.key)?, assignment: wire.assignment },
            Kind::SetOffsets(wire) => Self::SetOffsets { group: wire.group, offsets: offsets_from_wire(wire.offsets) },
            Kind::Delete(group) => Self::Delete { group: GroupId(group) },
        })
    }
}
