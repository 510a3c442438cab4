//! What the leader decides. Everything here is a pure function of a draft catalog, the time and what was heard: it
//! does no I/O, and only the changes that it makes to the draft are replicated.

mod assignment;
mod balance;
mod deletions;
mod groups;
mod growth;
mod liveness;
mod mirrors;
mod nodes;
mod progress;
mod read_only;
mod reopen;
mod segments;
mod share_groups;
mod storage;
mod subscriptions;
#[cfg(test)]
mod tests;
mod tokens;
mod topics;

use std::time::Duration;

use tidelog_proto::{Epoch, Error, ErrorCode, NodeId, PartitionId, Timestamp};
use tokio::time::Instant;

use self::balance::Balancer;
use self::groups::GroupManager;
use self::growth::GrowthTracker;
pub(crate) use self::liveness::{Health, Liveness, StreamId, UNHURRIED};
pub(crate) use self::progress::ProgressRecorder;
pub(crate) use self::read_only::{Followed, found as found_read_only};
use self::storage::{StorageManager, claims, manifests};
use crate::wire::Verdict;
use crate::{
    Catalog, Change, Command, GroupCommand, KafkaCommand, Node, Outcome, Partition, Refusal, SubscriptionCommand,
    TransactionCommand,
};

/// Whether a lost bookie is still needed takes a pass over all segments on bookies, so it is asked no more often than this.
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

/// The leader's memory between rounds. None of it has to survive a change of leader.
pub(crate) struct Controller {
    balancer: Balancer,
    storage: StorageManager,
    growths: GrowthTracker,
    groups: GroupManager,
    /// When lost bookies were last looked at, and in which version.
    swept: (Instant, u64),
}

/// The input of one round.
pub(crate) struct Round {
    pub now: Instant,
    /// The time by the cluster's clock, which retention and compaction go by.
    pub time: Timestamp,
    /// Whether the round is a periodic one, which also does the work that can wait.
    pub periodic: bool,
    pub health: Vec<(NodeId, Health)>,
    pub commands: Vec<Command>,
}

impl Controller {
    pub(crate) fn new(now: Instant) -> Self {
        let (storage, growths, groups) = Default::default();
        Self { balancer: Balancer::new(now), storage, growths, groups, swept: (now, 0) }
    }

    /// Turns the current catalog into the next one, and returns a verdict for each command.
    pub(crate) fn decide(&mut self, draft: &mut Catalog, round: Round) -> Vec<Verdict> {
        let Round { now, time, periodic, health, commands } = round;
        health.into_iter().for_each(|(id, health)| nodes::reconcile(draft, id, health, now));
        let verdicts = commands.into_iter().map(|command| self.carry_out(draft, time, command)).collect();
        self.growths.run(draft, now);
        self.balancer.run(draft, now, periodic);
        self.groups.run(draft, now, periodic);
        if periodic {
            subscriptions::dismiss_orphans(draft);
            deletions::erase_due(draft, time);
        }
        if periodic && !draft.store().is_read_only() {
            self.storage.run(draft, time);
        }
        if periodic && now >= self.swept.0 + SWEEP_INTERVAL && draft.version != self.swept.1 {
            self.swept = (now, draft.version);
            nodes::remove_unneeded_bookies(draft);
            groups::forget_ended(draft, time);
            if draft.store().is_read_only() {
                read_only::fit_replicas(draft);
            }
        }
        verdicts
    }

    /// Has a read-only cluster take over what the owner of its store has there.
    pub(crate) fn follow(&mut self, draft: &mut Catalog, followed: &Followed) {
        read_only::follow(draft, &mut self.groups, followed);
    }

    /// Carries a command out, or refuses it and leaves the draft as it was.
    fn carry_out(&mut self, draft: &mut Catalog, time: Timestamp, mut command: Command) -> Verdict {
        read_only::admit(draft, &mut command)?;
        match command {
            Command::CreateTopic { name, settings, token, kafka } => {
                return topics::create(draft, name, (settings, kafka), token);
            }
            Command::UpdateTopic { topic, change, kafka } => {
                let before = draft.topic(topic).map_or(0, |topic| topic.partitions.len());
                topics::update(draft, topic, change, kafka)?;
                self.growths.notice(topic);
                self.groups.handle_growth(draft, topic, before);
            }
            Command::DeleteTopic { topic, restores, at, keep } => {
                let deletion = deletions::terms(draft, at, keep, time);
                deletions::delete_topic(draft, &mut self.groups, (topic, restores), deletion);
            }
            Command::RestoreTopic { topic, restores, name } => {
                deletions::restore_topic(draft, (topic, restores), name)?
            }
            Command::BeginMirror { name, settings, source } => mirrors::begin(draft, name, settings, source)?,
            Command::SkipOffsets { partition, from, to, is_start } => {
                mirrors::skip(draft, partition, from, to, is_start)?
            }
            Command::EndMirror { topic } => mirrors::end(draft, topic)?,
            Command::OpenSegment { id, epoch, ensemble } => segments::open(draft, id, epoch, ensemble)?,
            Command::SealSegment { id, epoch, seal } => segments::seal(draft, id, epoch, seal, time)?,
            Command::RecordCheckpoint { segment, entry, covered, keep_from, epoch } => {
                segments::record_checkpoint(draft, (segment, entry), covered, keep_from, epoch)?
            }
            Command::ReplaceMember { segment, old, new } => segments::replace_member(draft, segment, old, new)?,
            Command::AddMember { segment, members, new } => segments::add_member(draft, segment, members, new)?,
            Command::Release { partition, epoch } => match draft.partition(partition) {
                Some(current) if current.epoch > epoch => {}
                _ => assignment::hand_over(draft, owned(draft, partition, epoch)?),
            },
            Command::SetLeaving { node, leaving } => {
                let node = draft
                    .node(node)
                    .ok_or_else(|| Error::new(ErrorCode::NotFound, format!("there is no node {node}")))?;
                draft.apply(Change::Node(Node { leaving, ..node.clone() }));
            }
            Command::SetStore { url } => storage::set_store(draft, url)?,
            Command::SealNow { topic } => storage::seal_now(draft, topic)?,
            Command::SealSoon { segment } => storage::seal_soon(draft, segment),
            Command::MoveStart { partition, start } => storage::move_start(draft, partition, start)?,
            Command::StoreObject { claim, partition, first, last, seal, object, carrier } => {
                claims::store_object(draft, claim, partition, first..=last, (seal, object), carrier, time)?
            }
            Command::EndClaim { claim, result } => {
                if let Some(failed) = claims::end(draft, claim, result) {
                    self.storage.handle_failure(&failed, time);
                }
            }
            Command::Recall { claim, recalled } => manifests::recall(draft, claim, recalled, time)?,
            Command::Reopen { partition, salvages, recalled } => {
                *draft = reopen::reopened(draft, partition, &salvages, &recalled)?
            }
            Command::Group(command) => self.groups.carry_out(draft, command)?,
            Command::Kafka(command) => self.groups.carry_out_for_kafka(draft, command)?,
            Command::Transaction(command) => self.groups.carry_out_for_transaction(draft, command, time)?,
            Command::Subscription(command) => return subscriptions::carry_out(draft, command, time),
            Command::EditShareGroup { name, exists, subscriptions, settings } => {
                share_groups::edit(draft, name, (exists, subscriptions), settings)?
            }
            Command::CreateToken { credential } => tokens::create(draft, credential)?,
            Command::RotateToken { former, next } => tokens::rotate(draft, former, next)?,
            Command::RevokeToken { digest } => tokens::revoke(draft, digest),
            Command::RaiseFormat { format } => nodes::raise_format(draft, format),
            Command::RecordTurn { turn, cleared_claim } => claims::record_turn(draft, turn, cleared_claim),
        }
        Ok(Outcome::Done)
    }
}

/// About how many records a command changes, so that a proposal can be bounded before it is decided.
pub(crate) fn weight(command: &Command) -> usize {
    match command {
        Command::CreateTopic { settings, .. } | Command::BeginMirror { settings, .. } => {
            1 + settings.partitions as usize
        }
        Command::UpdateTopic { change, .. } => 1 + change.partitions.unwrap_or(0) as usize,
        Command::Recall { recalled, .. } => recalled.segments.len(),
        Command::StoreObject { first, last, .. } => 1 + last.saturating_sub(*first).min(1_000) as usize,
        Command::DeleteTopic { .. }
        | Command::RestoreTopic { .. }
        | Command::EndMirror { .. }
        | Command::SealNow { .. } => 1_000,
        Command::Group(GroupCommand::Commit { offsets, .. } | GroupCommand::SetOffsets { offsets, .. }) => {
            offsets.len().max(1)
        }
        Command::Group(GroupCommand::Join { terms, .. }) => 10 * terms.topics.len().max(1),
        Command::Group(GroupCommand::Delete { .. }) => 1_000,
        Command::Kafka(KafkaCommand::Record { roster, .. }) => 1 + roster.size_bytes() / 100,
        Command::Kafka(KafkaCommand::Commit { notes, .. })
        | Command::Transaction(TransactionCommand::Pend { notes, .. }) => {
            notes.values().map(|it| 1 + it.text.len() / 100).sum()
        }
        Command::Kafka(KafkaCommand::Enrol { terms, .. }) => 1 + terms.topics.len(),
        Command::Kafka(KafkaCommand::Convert { terms, .. }) => terms.values().map(|it| 1 + it.topics.len()).sum(),
        Command::Kafka(KafkaCommand::DeleteOffsets { partitions, .. }) => partitions.len(),
        Command::Subscription(
            SubscriptionCommand::RaiseFloor { .. }
            | SubscriptionCommand::Defer { .. }
            | SubscriptionCommand::Sleep { .. },
        ) => 1,
        Command::Subscription(_) | Command::EditShareGroup { .. } => 100,
        Command::CreateToken { .. } | Command::RotateToken { .. } | Command::RevokeToken { .. } => 100,
        _ => 1,
    }
}

/// The partition, if `epoch` is its own.
fn owned(catalog: &Catalog, id: PartitionId, epoch: Epoch) -> Result<Partition, Refusal> {
    catalog.partition(id).filter(|partition| partition.epoch == epoch).cloned().ok_or(Refusal::Deposed)
}

fn conflict(why: String) -> Refusal {
    Error::new(ErrorCode::Conflict, why).into()
}

fn topic_deleted() -> Error {
    Error::new(ErrorCode::TopicNotFound, "the topic has been deleted")
}
