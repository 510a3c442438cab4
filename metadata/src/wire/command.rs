//! Commands and what became of them.

use tidelog_proto::{ClaimId, EntryId, Epoch, Error, NodeId, Offset, PartitionId, Result, TopicId};

use super::pb::command::Command as Kind;
use super::pb::end_claim::Result as Ended;
use super::{ensemble_from_wire, ensemble_to_wire, pb, required, segment_id, tokens};
use crate::{Command, Outcome, Refusal, Salvage};

/// The leader's answer to one command.
pub(crate) type Verdict = Result<Outcome, Refusal>;

impl From<Command> for pb::Command {
    fn from(command: Command) -> Self {
        let kind = match command {
            Command::CreateTopic { name, settings, token } => {
                Kind::CreateTopic(pb::CreateTopic { name, settings: Some(settings.into()), token })
            }
            Command::UpdateTopic { topic, change } => {
                Kind::UpdateTopic(pb::UpdateTopic { topic: topic.0, change: Some(change.into()) })
            }
            Command::DeleteTopic { topic } => Kind::DeleteTopic(pb::DeleteTopic { topic: topic.0 }),
            Command::OpenSegment { id, epoch, ensemble } => Kind::OpenSegment(pb::OpenSegment {
                id: Some(id.into()),
                epoch: epoch.0,
                ensemble: ensemble_to_wire(ensemble),
            }),
            Command::SealSegment { id, epoch, seal } => {
                Kind::SealSegment(pb::SealSegment { id: Some(id.into()), epoch: epoch.0, seal: Some(seal.into()) })
            }
            Command::RecordCheckpoint { segment, entry, covered, keep_from, epoch } => {
                Kind::RecordCheckpoint(pb::RecordCheckpoint {
                    segment: Some(segment.into()),
                    entry: entry.0,
                    covered,
                    keep_from,
                    epoch: epoch.0,
                })
            }
            Command::Release { partition, epoch } => {
                Kind::Release(pb::Release { partition: partition.0, epoch: epoch.0 })
            }
            Command::ReplaceMember { segment, old, new } => {
                Kind::ReplaceMember(pb::ReplaceMember { segment: Some(segment.into()), old: old.0, new: new.0 })
            }
            Command::AddMember { segment, members, new } => {
                Kind::AddMember(pb::AddMember { segment: Some(segment.into()), members: members as u32, new: new.0 })
            }
            Command::SetLeaving { node, leaving } => Kind::SetLeaving(pb::SetLeaving { node: node.0, leaving }),
            Command::SetStore { url } => Kind::SetStore(pb::SetStore { url }),
            Command::SealNow { topic } => Kind::SealNow(pb::SealNow { topic: topic.0 }),
            Command::SealSoon { segment } => Kind::SealSoon(segment.into()),
            Command::MoveStart { partition, start } => {
                Kind::MoveStart(pb::MoveStart { partition: partition.0, start: start.0 })
            }
            Command::StoreObject { claim, first, last, seal, object } => {
                let (seal, object) = (Some(seal.into()), Some(object.into()));
                Kind::StoreObject(pb::StoreObject { claim: claim.0, first, last, seal, object })
            }
            Command::EndClaim { claim, result } => {
                let result = Some(result.map_or_else(Ended::Problem, |offset| Ended::CompactedTo(offset.0)));
                Kind::EndClaim(pb::EndClaim { claim: claim.0, result })
            }
            Command::Reopen { partition, salvages } => Kind::Reopen(pb::Reopen {
                partition: partition.0,
                salvages: salvages.into_iter().map(Into::into).collect(),
            }),
            Command::Group(command) => Kind::Group(command.into()),
            Command::Kafka(command) => Kind::Kafka(command.into()),
            Command::Subscription(command) => Kind::Subscription(command.into()),
            Command::CreateToken { digest, token } => Kind::CreateToken(tokens::to_wire(digest, &token)),
            Command::RevokeToken { digest } => Kind::RevokeToken(tokens::digest_to_wire(digest)),
            Command::RaiseFormat { format } => Kind::RaiseFormat(format),
            Command::RecordTurn { turn, cleared_claim } => {
                Kind::RecordTurn(pb::RecordTurn { turn: Some(turn.into()), cleared_claim: cleared_claim.0 })
            }
        };
        Self { command: Some(kind) }
    }
}

impl TryFrom<pb::Command> for Command {
    type Error = Error;

    fn try_from(wire: pb::Command) -> Result<Self> {
        Ok(match required("command", wire.command)? {
            Kind::CreateTopic(pb::CreateTopic { name, settings, token }) => {
                Self::CreateTopic { name, settings: required("settings", settings)?.try_into()?, token }
            }
            Kind::UpdateTopic(pb::UpdateTopic { topic, change }) => {
                Self::UpdateTopic { topic: TopicId(topic), change: required("change", change)?.try_into()? }
            }
            Kind::DeleteTopic(pb::DeleteTopic { topic }) => Self::DeleteTopic { topic: TopicId(topic) },
            Kind::OpenSegment(pb::OpenSegment { id, epoch, ensemble }) => {
                Self::OpenSegment { id: segment_id(id)?, epoch: Epoch(epoch), ensemble: ensemble_from_wire(ensemble) }
            }
            Kind::SealSegment(pb::SealSegment { id, epoch, seal }) => {
                Self::SealSegment { id: segment_id(id)?, epoch: Epoch(epoch), seal: required("seal", seal)?.into() }
            }
            Kind::RecordCheckpoint(pb::RecordCheckpoint { segment, entry, covered, keep_from, epoch }) => {
                Self::RecordCheckpoint {
                    segment: segment_id(segment)?,
                    entry: EntryId(entry),
                    covered,
                    keep_from,
                    epoch: Epoch(epoch),
                }
            }
            Kind::Release(pb::Release { partition, epoch }) => {
                Self::Release { partition: PartitionId(partition), epoch: Epoch(epoch) }
            }
            Kind::ReplaceMember(pb::ReplaceMember { segment, old, new }) => {
                Self::ReplaceMember { segment: segment_id(segment)?, old: NodeId(old), new: NodeId(new) }
            }
            Kind::AddMember(pb::AddMember { segment, members, new }) => {
                Self::AddMember { segment: segment_id(segment)?, members: members as usize, new: NodeId(new) }
            }
            Kind::SetLeaving(pb::SetLeaving { node, leaving }) => Self::SetLeaving { node: NodeId(node), leaving },
            Kind::SetStore(pb::SetStore { url }) => Self::SetStore { url },
            Kind::SealNow(pb::SealNow { topic }) => Self::SealNow { topic: TopicId(topic) },
            Kind::SealSoon(segment) => Self::SealSoon { segment: segment_id(Some(segment))? },
            Kind::MoveStart(pb::MoveStart { partition, start }) => {
                Self::MoveStart { partition: PartitionId(partition), start: Offset(start) }
            }
            Kind::StoreObject(pb::StoreObject { claim, first, last, seal, object }) => {
                let (seal, object) = (required("seal", seal)?.into(), required("object", object)?.into());
                Self::StoreObject { claim: ClaimId(claim), first, last, seal, object }
            }
            Kind::EndClaim(pb::EndClaim { claim, result }) => Self::EndClaim {
                claim: ClaimId(claim),
                result: match required("result", result)? {
                    Ended::CompactedTo(offset) => Ok(Offset(offset)),
                    Ended::Problem(problem) => Err(problem),
                },
            },
            Kind::Reopen(pb::Reopen { partition, salvages }) => Self::Reopen {
                partition: PartitionId(partition),
                salvages: salvages.into_iter().map(TryInto::try_into).collect::<Result<_>>()?,
            },
            Kind::Group(command) => Self::Group(command.try_into()?),
            Kind::Kafka(command) => Self::Kafka(command.try_into()?),
            Kind::Subscription(command) => Self::Subscription(command.try_into()?),
            Kind::CreateToken(wire) => {
                tokens::from_wire(wire).map(|(digest, token)| Self::CreateToken { digest, token })?
            }
            Kind::RevokeToken(digest) => Self::RevokeToken { digest: tokens::digest_from_wire(&digest)? },
            Kind::RaiseFormat(format) => Self::RaiseFormat { format },
            Kind::RecordTurn(pb::RecordTurn { turn, cleared_claim }) => {
                Self::RecordTurn { turn: required("turn", turn)?.into(), cleared_claim: ClaimId(cleared_claim) }
            }
        })
    }
}

impl From<Salvage> for pb::Salvage {
    fn from(Salvage { segment, was, seal }: Salvage) -> Self {
        Self { segment: Some(segment.into()), was: was.map(Into::into), seal: Some(seal.into()) }
    }
}

impl TryFrom<pb::Salvage> for Salvage {
    type Error = Error;

    fn try_from(pb::Salvage { segment, was, seal }: pb::Salvage) -> Result<Self> {
        Ok(Self { segment: segment_id(segment)?, was: was.map(Into::into), seal: required("seal", seal)?.into() })
    }
}

pub(crate) fn verdict_to_wire(verdict: Verdict) -> pb::Verdict {
    let (outcome, error) = match verdict {
        Ok(Outcome::Done) => (pb::Outcome::Done, None),
        Ok(Outcome::Existed) => (pb::Outcome::Existed, None),
        Err(Refusal::Deposed) => (pb::Outcome::Deposed, None),
        Err(Refusal::Rejected(error)) => (pb::Outcome::Rejected, Some(error.into())),
    };
    pb::Verdict { outcome: outcome.into(), error }
}

pub(crate) fn verdict_from_wire(wire: pb::Verdict) -> Result<Verdict> {
    Ok(match wire.outcome() {
        pb::Outcome::Done => Ok(Outcome::Done),
        pb::Outcome::Existed => Ok(Outcome::Existed),
        pb::Outcome::Deposed => Err(Refusal::Deposed),
        pb::Outcome::Rejected => Err(Refusal::Rejected(required("error", wire.error)?.into())),
        pb::Outcome::Unspecified => required("outcome", None)?,
    })
}
