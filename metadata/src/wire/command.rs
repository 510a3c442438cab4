//! Commands and what became of them.

use tidelog_proto::{MemberId, Offset, Result};

use super::mapping::{by_cases, by_fields, by_functions, by_variants};
use super::pb::command::Command as Kind;
use super::pb::end_claim::Result as Ended;
use super::pb::group_command::Command as GroupKind;
use super::pb::subscription_command::Command as SubscriptionKind;
use super::{pb, required};
use crate::{Command, Floor, GroupCommand, Outcome, Recalled, Refusal, Salvage, SubscriptionCommand};

/// The leader's answer to one command.
pub(crate) type Verdict = Result<Outcome, Refusal>;

by_variants! {
    Command = Command.command: Kind;
    messages {
        CreateTopic { name, settings, token, kafka } = CreateTopic(CreateTopic);
        UpdateTopic { topic, change, kafka } = UpdateTopic(UpdateTopic);
        DeleteTopic { topic, restores, at, keep } = DeleteTopic(DeleteTopic);
        RestoreTopic { topic, restores, name } = RestoreTopic(RestoreTopic);
        BeginMirror { name, settings, source } = BeginMirror(BeginMirror);
        SkipOffsets { partition, from, to, is_start } = SkipOffsets(SkipOffsets);
        OpenSegment { id, epoch, ensemble } = OpenSegment(OpenSegment);
        SealSegment { id, epoch, seal } = SealSegment(SealSegment);
        RecordCheckpoint { segment, entry, covered, keep_from, epoch } = RecordCheckpoint(RecordCheckpoint);
        Release { partition, epoch } = Release(Release);
        ReplaceMember { segment, old, new } = ReplaceMember(ReplaceMember);
        AddMember { segment, members, new } = AddMember(AddMember);
        SetLeaving { node, leaving } = SetLeaving(SetLeaving);
        SetStore { url } = SetStore(SetStore);
        SealNow { topic } = SealNow(SealNow);
        MoveStart { partition, start } = MoveStart(MoveStart);
        StoreObject { claim, partition, first, last, seal, object, carrier } = StoreObject(StoreObject);
        EndClaim { claim, result } = EndClaim(EndClaim);
        Reopen { partition, salvages, recalled } = Reopen(Reopen);
        Recall { claim, recalled } = Recall(Recall);
        RecordTurn { turn, cleared_claim } = RecordTurn(RecordTurn);
        RotateToken { former, next } = RotateToken(RotateToken);
        EditShareGroup { name, exists, subscriptions, settings } = EditShareGroup(EditShareGroup);
    }
    values { Group, Kafka, Subscription, Transaction }
    topic: [Command::EndMirror { topic }] [Kind::EndMirror(topic)];
    segment: [Command::SealSoon { segment }] [Kind::SealSoon(segment)];
    credential: [Command::CreateToken { credential }] [Kind::CreateToken(credential)];
    digest: [Command::RevokeToken { digest }] [Kind::RevokeToken(digest)];
    format: [Command::RaiseFormat { format }] [Kind::RaiseFormat(format)];
}

by_variants! {
    GroupCommand = GroupCommand.command: GroupKind;
    messages {
        Join { group, member, replaces, terms, attachment, offsets } = Join(JoinGroup);
        Attach { key, attachment } = Attach(AttachMember);
        Detach { key, attachment } = Detach(AttachMember);
        Leave { key, attachment } = Leave(AttachMember);
        Commit { key, offsets } = Commit(CommitAsMember);
        Accept { key, assignment } = Accept(AcceptAssignment);
        SetOffsets { group, offsets } = SetOffsets(SetOffsets);
    }
    values {}
    group: [GroupCommand::Delete { group }] [GroupKind::Delete(group)];
}

by_variants! {
    SubscriptionCommand = SubscriptionCommand.command: SubscriptionKind;
    messages {
        Create { topic, name, settings, token, starts, worker, sqs } = Create(CreateSubscription);
        Revise { key, change, replaces, sqs } = Revise(ReviseSubscription);
        Update { key, change, ends } = Update(UpdateSubscription);
        Seek { key, token, starts } = Seek(SeekSubscription);
        Delete { key, restores, at, keep } = DeleteAndKeep(DeleteSubscription);
        Restore { key, restores, name } = Restore(RestoreSubscription);
        Enlist { key, worker } = Enlist(Enlistment);
        Dismiss { key, worker } = Dismiss(Enlistment);
        Sleep { partition, epoch, next_segment, sleepers } = Sleep(Sleep);
        Defer { partition, subscription, generation, deferral } = Defer(Defer);
    }
    values {}
    key: [SubscriptionCommand::Erase { key }] [SubscriptionKind::Delete(key)];
    partition, subscription, generation, offset:
        [SubscriptionCommand::RaiseFloor { partition, subscription, floor: Floor { generation, offset } }]
        [SubscriptionKind::RaiseFloor(pb::Floor { partition, subscription, generation, offset })];
}

by_fields! {
    Salvage = Salvage { segment, was, seal }
    Recalled = Recalled { manifest, segments }
}

by_cases! {
    Result<Offset, String> = Ended;
    offset: [Ok(offset)] [Ended::CompactedTo(offset)];
    problem: [Err(problem)] [Ended::Problem(problem)];
}

by_functions! {
    [Option<MemberId>] = [u64]: |it| it.map_or(0, |member| member.0), |wire, _| Ok((wire != 0).then_some(MemberId(wire)));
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
