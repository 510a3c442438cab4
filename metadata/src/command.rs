//! What clients may ask of the metadata service.
//!
//! A command that timed out may have committed, so every command is safe to repeat: the repeat recognises the first
//! one's success, or is refused because the world has moved on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tidelog_proto::access::Digest;
use tidelog_proto::subscription::{SubscriptionChange, SubscriptionSettings};
use tidelog_proto::{
    ClaimId, EntryId, Epoch, GroupId, MemberId, NodeId, Offset, PartitionId, SegmentId, SettingsChange, SubscriptionId,
    Timestamp, TopicId, TopicSettings, TransactionId,
};

use crate::{
    Attachment, Credential, Deferral, Floor, KafkaEdit, MemberKey, Note, Object, Roster, Seal, Segment, ShareEdit,
    Sleepers, SqsRecord, SubscriptionKey, Terms, Turn,
};

/// A request to change the catalog.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each command describes its fields")]
pub enum Command {
    /// Creates a topic and gives its partitions owners. `token` is random, and the same in a repeat.
    CreateTopic { name: String, settings: TopicSettings, token: u64, kafka: KafkaEdit },
    /// Changes a topic's settings, adding partitions if they call for more.
    UpdateTopic { topic: TopicId, change: SettingsChange, kafka: KafkaEdit },
    /// Deletes a topic `at` a broker's time, and keeps it for so long. With no time to `keep` it is erased, also if it
    /// was deleted before. Done if it has been restored since it had so many `restores`.
    DeleteTopic { topic: TopicId, restores: u32, at: Timestamp, keep: Duration },
    /// Brings a deleted topic back under `name`. Done if it has been restored since it had so many `restores`.
    RestoreTopic { topic: TopicId, restores: u32, name: String },
    /// Makes a topic the mirror of `source`. It is created, or else must never have had a message. Done if it is or has
    /// been that mirror.
    BeginMirror { name: String, settings: TopicSettings, source: String },
    /// Has a mirror's partition, which is sealed and has reached `from`, go on at `to`. One that is empty starts there
    /// if that `is_start` of its source, and otherwise this leaves a hole. Done if it has got that far.
    SkipOffsets { partition: PartitionId, from: Offset, to: Offset, is_start: bool },
    /// Has a mirror take publishes in place of copies, for good.
    EndMirror { topic: TopicId },
    /// Registers a log's next segment, if `epoch` is the partition's.
    OpenSegment { id: SegmentId, epoch: Epoch, ensemble: Vec<NodeId> },
    /// Seals a log's oldest open segment, if `epoch` is the partition's. A segment with no entries is removed.
    SealSegment { id: SegmentId, epoch: Epoch, seal: Seal },
    /// Notes a confirmed checkpoint, which covers the message segments below `covered`, and removes the segments
    /// of its log before its own and before `keep_from`, if `epoch` is the partition's.
    RecordCheckpoint { segment: SegmentId, entry: EntryId, covered: u64, keep_from: Option<u64>, epoch: Epoch },
    /// Gives a partition up. It goes, under a higher epoch, to its successor, else to another broker, else back to
    /// the same one. Done if the epoch has moved on already.
    Release { partition: PartitionId, epoch: Epoch },
    /// Puts `new`, which has a complete copy, in the place of `old` in a sealed segment's ensemble.
    ReplaceMember { segment: SegmentId, old: NodeId, new: NodeId },
    /// Adds `new`, which has a complete copy, to a sealed segment's ensemble, if that still has so many `members` and its
    /// topic calls for more. Only from format 2 on.
    AddMember { segment: SegmentId, members: usize, new: NodeId },
    /// Starts, or calls off, the move of a broker's partitions or a bookie's copies to other nodes.
    SetLeaving { node: NodeId, leaving: bool },
    /// Makes `url` the cluster's object store, unless it has another.
    SetStore { url: String },
    /// Has the open segments of a topic sealed, so that they are tiered.
    SealNow { topic: TopicId },
    /// Has the owner seal a segment, because a member's copy is in doubt until then. Only from format 2 on.
    SealSoon { segment: SegmentId },
    /// Deletes a partition's messages before `start`, which must be confirmed. Done if it starts there or later.
    MoveStart { partition: PartitionId, start: Offset },
    /// Puts a verified object in the place of the message segments from `first` to `last`, if the claim on them still
    /// holds. It takes the number `last`. This ends the claim, unless that is for a compaction. An object on bookies
    /// comes with its `carrier`, which a majority has flushed.
    StoreObject {
        claim: ClaimId,
        partition: PartitionId,
        first: u64,
        last: u64,
        seal: Seal,
        object: Object,
        carrier: Option<Segment>,
    },
    /// Offers the catalog a manifest's oldest segments, and ends the claim on it. Done if that has ended.
    Recall { claim: ClaimId, recalled: Recalled },
    /// Ends a claim: a compaction that has come as far as this offset, or any that has failed for this reason.
    EndClaim { claim: ClaimId, result: Result<Offset, String> },
    /// Cuts segments down to what is left of them, if they are as they were found, and starts a new epoch. If one open
    /// message segment is among them, all must be. Those that are in manifests are `recalled` first.
    Reopen { partition: PartitionId, salvages: Vec<Salvage>, recalled: Vec<Recalled> },
    /// Changes a group.
    Group(GroupCommand),
    /// Changes a group on behalf of Kafka clients.
    Kafka(KafkaCommand),
    /// Changes a subscription.
    Subscription(SubscriptionCommand),
    /// Changes a share group's record, which need not be there. One that ceases to exist keeps only its settings.
    EditShareGroup { name: String, exists: Option<bool>, subscriptions: ShareEdit, settings: KafkaEdit },
    /// Changes groups on behalf of a transaction. Only from format 2 on.
    Transaction(TransactionCommand),
    /// Adds a token, unless another has its name.
    CreateToken { credential: Arc<Credential> },
    /// Gives a token its `next` secret, if `former` is the present one. That gets its new end. Only from format 2 on.
    RotateToken { former: Arc<Credential>, next: Arc<Credential> },
    /// Removes a token. Done if it is gone already.
    RevokeToken { digest: Digest },
    /// Says that every metadata node reads this format, which raises the cluster's as far as the other nodes allow.
    RaiseFormat { format: u32 },
    /// Notes the turn in the object store that the leader takes next, or has taken, and clears the claims up to
    /// `cleared_claim` for work. Neither ever goes back.
    RecordTurn { turn: Turn, cleared_claim: ClaimId },
}

impl Command {
    /// Erases a topic that has never been restored.
    pub fn erase(topic: TopicId) -> Self {
        Self::DeleteTopic { topic, restores: 0, at: Timestamp::default(), keep: Duration::ZERO }
    }
}

/// An offset for each of some partitions.
pub type Offsets = BTreeMap<PartitionId, Offset>;

/// A request to change a group. Partitions are assigned anew in the same proposal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each command describes its fields")]
pub enum GroupCommand {
    /// Adds a member, and creates the group if need be. Where the group has no offset in a partition of the member's
    /// topics, it gets the one in `offsets`, or else the partition's start. It takes the place of a member with its
    /// instance only if that is the one it `replaces`, so a late repeat does not put a successor out.
    Join {
        group: String,
        member: MemberId,
        replaces: Option<MemberId>,
        terms: Terms,
        attachment: Attachment,
        offsets: Offsets,
    },
    /// Notes that a member is on another stream now.
    Attach { key: MemberKey, attachment: Attachment },
    /// Starts a member's session timeout, unless it is on another stream by now.
    Detach { key: MemberKey, attachment: Attachment },
    /// Removes a member, unless it is on another stream by now.
    Leave { key: MemberKey, attachment: Attachment },
    /// Raises offsets, if the member holds all their partitions.
    Commit { key: MemberKey, offsets: Offsets },
    /// Frees the partitions that this assignment, or an earlier one, has taken from the member.
    Accept { key: MemberKey, assignment: u64 },
    /// Sets offsets, if no member holds any of their partitions, and creates the group if need be.
    SetOffsets { group: String, offsets: Offsets },
    /// Removes a group and its offsets, if it has no members. Done if it is gone already.
    Delete { group: GroupId },
}

/// A request to change a group on behalf of Kafka clients.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each command describes its fields")]
pub enum KafkaCommand {
    /// Puts a roster in the place of the one with the token `replaces`, and makes its seats the group's members, with
    /// `holdings`. One without seats has the token zero, and leaves the group empty. Creates the group if need be.
    Record { group: String, replaces: u64, roster: Arc<Roster>, holdings: BTreeMap<MemberId, BTreeSet<PartitionId>> },
    /// Adds a member whose partitions the leader assigns, or changes its terms and its coordinator. Only one that
    /// `is_joining` may be new, and it takes the place of one with its instance that has left.
    Enrol { group: String, member: MemberId, terms: Terms, attachment: Attachment, is_joining: bool },
    /// Removes the roster with the token `replaces`. Its members stay, with their partitions and these terms, and from
    /// then on the leader assigns.
    Convert { group: GroupId, replaces: u64, terms: BTreeMap<MemberId, Terms> },
    /// Sets offsets `by` a member in its generation or epoch; by no member, if none holds any of their partitions.
    /// Creates the group if need be.
    Commit { group: String, by: Option<(MemberId, i32)>, notes: BTreeMap<PartitionId, Note> },
    /// Removes offsets, if no member holds any of their partitions.
    DeleteOffsets { group: GroupId, partitions: BTreeSet<PartitionId> },
}

impl From<GroupCommand> for Command {
    fn from(command: GroupCommand) -> Self {
        Self::Group(command)
    }
}

/// A request to change a subscription. A `token` is random, and the same in a repeat.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each command describes its fields")]
pub enum SubscriptionCommand {
    /// Creates a subscription that begins at `starts`, and elsewhere at a partition's start. With a `worker` it is
    /// temporary, and one that exists is left as it is, whatever its settings.
    Create {
        topic: TopicId,
        name: String,
        settings: Box<SubscriptionSettings>,
        token: u64,
        starts: Offsets,
        worker: Option<Attachment>,
        sqs: Option<Arc<SqsRecord>>,
    },
    /// Changes settings and writes the record for SQS, if that still has the token `replaces`.
    Revise { key: SubscriptionKey, change: Box<SubscriptionChange>, replaces: u64, sqs: Arc<SqsRecord> },
    /// Changes settings. A new filter decides from `ends` on, and only from format 2 on.
    Update { key: SubscriptionKey, change: Box<SubscriptionChange>, ends: Offsets },
    /// Removes a subscription for good. Done if it is gone already.
    Erase { key: SubscriptionKey },
    /// As [`Command::DeleteTopic`]. Only from format 2 on.
    Delete { key: SubscriptionKey, restores: u32, at: Timestamp, keep: Duration },
    /// As [`Command::RestoreTopic`].
    Restore { key: SubscriptionKey, restores: u32, name: String },
    /// Begins a new generation at `starts`, in those partitions.
    Seek { key: SubscriptionKey, token: u64, starts: Offsets },
    /// Raises a floor, if it is still of that generation.
    RaiseFloor { partition: PartitionId, subscription: SubscriptionId, floor: Floor },
    /// Lets retention pass the messages that hold a floor back, and are delayed for long. Since format 2.
    Defer { partition: PartitionId, subscription: SubscriptionId, generation: u64, deferral: Deferral },
    /// Adds a worker, as the youngest.
    Enlist { key: SubscriptionKey, worker: Attachment },
    /// Removes a worker, and with the last one a temporary subscription.
    Dismiss { key: SubscriptionKey, worker: Attachment },
    /// Notes that a partition's queues have nothing to do, if their log is sealed and has not gone on. From format 2 on.
    Sleep { partition: PartitionId, epoch: Epoch, next_segment: u64, sleepers: Sleepers },
}

impl From<SubscriptionCommand> for Command {
    fn from(command: SubscriptionCommand) -> Self {
        Self::Subscription(command)
    }
}

/// A request on behalf of a transaction that commits offsets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each command describes its fields")]
pub enum TransactionCommand {
    /// Adds offsets to those that are pending, if the transaction has not ended and a plain commit `by` the same
    /// committer would count. Creates the group if need be.
    Pend { transaction: TransactionId, group: String, by: Committer, notes: BTreeMap<PartitionId, Note> },
    /// Commits or drops the pending offsets. Done if the transaction has ended already.
    Conclude { transaction: TransactionId, is_commit: bool },
}

/// Who commits offsets in a transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Committer {
    /// `None` for one outside the group.
    pub member: Option<MemberId>,
    /// Present for a Kafka client. One of those that names no member passes no fence, as in Kafka.
    pub generation: Option<i32>,
}

/// What is left of a segment whose majority is gone for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Salvage {
    /// The segment.
    pub segment: SegmentId,
    /// Its seal so far, or `None` if it is open.
    pub was: Option<Seal>,
    /// The part that can still be read. With no entries, the segment is removed.
    pub seal: Seal,
}

/// The oldest segments of a manifest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recalled {
    /// The claim that wrote the manifest.
    pub manifest: ClaimId,
    /// Oldest first.
    pub segments: Vec<Segment>,
}

/// What a command did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It, or an earlier attempt at it, took effect.
    Done,
    /// The topic or subscription was there already, with the same settings.
    Existed,
}

/// Why a command was refused. It has changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The partition has a newer epoch or has been deleted: stop serving it.
    #[error("the partition has a newer owner or has been deleted")]
    Deposed,
    /// The command does not fit the catalog, for a reason that a user may be shown.
    #[error(transparent)]
    Rejected(#[from] tidelog_proto::Error),
}

/// Why a call to the metadata service failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MetadataError {
    /// The leader refused the command.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// No leader was reached, so nothing was changed.
    #[error("the metadata service has no leader within reach: {0}")]
    Unavailable(String),
    /// The command was sent and not answered. It may have committed.
    #[error("the metadata service did not answer in time: {0}")]
    OutcomeUnknown(String),
}

impl From<MetadataError> for tidelog_proto::Error {
    fn from(error: MetadataError) -> Self {
        match error {
            MetadataError::Refused(Refusal::Rejected(error)) => error,
            MetadataError::Refused(Refusal::Deposed) => {
                Self::new(tidelog_proto::ErrorCode::NotOwner, error.to_string())
            }
            MetadataError::Unavailable(_) => Self::unavailable(format!("{error}; try again")),
            MetadataError::OutcomeUnknown(_) => Self::outcome_unknown(format!("{error}; try again")),
        }
    }
}
