//! The model: what Tidelog must do, in plain maps and with no thought for speed.
//!
//! Each operation has a rule, which takes the request and the product's answer. It changes the model as the operation
//! must change the product, and fails if the answer is wrong. Where the product has a choice, such as which of the
//! ready messages to deliver, the rule checks that the choice was allowed and then follows it. A rule that returns one
//! of the product's own errors says that the request must be refused with that code, and must change nothing.
//!
//! What the product does unasked, such as moving dead letters and removing old messages, is in [`background`] and
//! [`removals`]. After that, [`comparison`] holds everything that the cluster shows against the model.

mod background;
mod cluster;
mod comparison;
mod deletions;
mod display;
mod groups;
mod kafka;
mod letters;
mod messages;
mod queue;
mod removals;
mod shares;
mod sqs;
mod steps;
mod subscriptions;
mod tokens;
mod topics;
mod transactions;
mod turns;
mod workers;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::ops::RangeBounds;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Message, Offset, Position, Timestamp, TopicSettings};

pub(super) use self::cluster::Aftermath;
pub(super) use self::groups::Membership;
pub(super) use self::kafka::{CommittedPage, Part, meanings};
use self::queue::Fate;
pub(super) use self::queue::{Act, Queue, Stage};
pub(super) use self::shares::ShareSession;
pub(super) use self::sqs::{Created, Names, Sent, SqsSettlement, meaning};
use self::steps::{Hidden, Waiting};
pub(super) use self::transactions::{Open, Producer};
pub(super) use self::workers::Shift;
use crate::node::Shape;

pub(super) type Answer<T> = Result<T, Error>;

/// A partition's number and an offset in it.
pub(super) type Place = (u32, u64);

#[derive(Clone)]
pub(super) struct Model {
    shape: Shape,
    /// By the wall clock, which delays, timeouts and expiries go by.
    pub(super) now: Timestamp,
    /// How long the cluster had run when the present step began. Retention goes by that, whatever the wall clock says.
    pub(super) uptime: Duration,
    pub(super) topics: BTreeMap<String, Topic>,
    deleted_topics: Vec<deletions::DeletedTopic>,
    deleted_queue: Option<deletions::DeletedQueue>,
    pub(super) groups: BTreeMap<String, Group>,
    /// By secret.
    pub(super) tokens: BTreeMap<String, v1::Token>,
    /// Those of the secrets that a rotation has replaced.
    replaced_secrets: std::collections::BTreeSet<String>,
    /// Those that have been told, by their token's secret. `None` is the administrator's.
    pub(super) access_keys: BTreeMap<Option<String>, v1::GetAccessKeyResponse>,
    /// Both by transactional id.
    pub(super) producers: BTreeMap<String, Producer>,
    pub(super) transactions: BTreeMap<String, Open>,
    /// Whether a transaction has ever been asked for.
    pub(super) has_coordinators: bool,
    /// The transactional id that the present publish is under.
    publisher: Option<String>,
    /// The secret that the present call shows. `None` is the administrator's.
    pub(super) caller: Option<String>,
    /// Tells apart what has had the same name, and the streams of workers.
    last_serial: u64,
    last_topic_id: u64,
    /// The messages that the running brokers have stored, if they all started together.
    traffic: Option<u64>,
}

#[derive(Clone)]
pub(super) struct Topic {
    pub(super) id: u64,
    pub(super) settings: TopicSettings,
    pub(super) logs: Vec<Log>,
    pub(super) queues: BTreeMap<String, Queue>,
    /// Where each id was last stored, and until when that must be remembered.
    ids: BTreeMap<String, (Place, Timestamp)>,
    /// By producer and partition: the sequence, the first offset and the size of its last batch.
    pub(super) producers: BTreeMap<(u64, u32), (u32, u64, u32)>,
    /// When that batch was stored.
    heard_at: BTreeMap<(u64, u32), Timestamp>,
}

/// One partition.
#[derive(Clone, Default)]
pub(super) struct Log {
    pub(super) start: u64,
    /// Where retention takes the start at some point of the present step.
    coming_start: u64,
    /// Readers stop here, at the first message of an open transaction if there is one.
    pub(super) end: u64,
    /// How many offsets have been given out from there on.
    unstable: u64,
    waiting: BTreeMap<u64, Waiting>,
    /// Markers and aborted messages.
    hidden: BTreeMap<u64, Hidden>,
    tiered_end: u64,
    /// How many messages and markers it has ever had.
    appended: u64,
    entries: BTreeMap<u64, Rc<Entry>>,
    /// What was there when the start moved past it.
    passed: BTreeMap<u64, Rc<Entry>>,
    /// The dead letters that their subscription has purged or got back.
    spent: BTreeSet<u64>,
    /// Where it ended when its topic grew to so many partitions.
    growths: BTreeMap<u32, u64>,
}

#[derive(Debug)]
struct Entry {
    message: Message,
    stored_at: Timestamp,
    stored_at_uptime: Duration,
    /// How many partitions the topic had then.
    partitions: u32,
    /// For a redriven message, the serial of the one subscription or group that gets it.
    audience: Option<u64>,
    /// If a subscription has put it there as a dead letter.
    letter: Option<Letter>,
}

#[derive(Clone, Debug)]
struct Letter {
    /// The subscription's serial.
    sender: u64,
    /// What a redrive must bring back, but for the timestamp.
    message: Message,
    /// The partition that it came from, unless its key had chosen that.
    origin: Option<u32>,
}

#[derive(Clone)]
pub(super) struct Group {
    serial: u64,
    /// By topic and partition.
    pub(super) offsets: BTreeMap<(String, u32), u64>,
}

impl Model {
    pub(super) fn new(shape: Shape, now: Timestamp) -> Self {
        let (topics, groups, tokens, access_keys, producers, transactions) = Default::default();
        let uptime = Duration::ZERO;
        Self {
            shape,
            now,
            uptime,
            topics,
            groups,
            tokens,
            replaced_secrets: Default::default(),
            deleted_topics: Vec::new(),
            deleted_queue: None,
            access_keys,
            producers,
            transactions,
            has_coordinators: false,
            publisher: None,
            caller: None,
            last_serial: 0,
            last_topic_id: 0,
            traffic: Some(0),
        }
    }

    /// Applies a rule to a call that was made with the token `caller`.
    pub(super) fn judge<T: Debug>(
        &mut self,
        caller: Option<String>,
        answer: &Answer<T>,
        rule: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut changed = Self { caller, ..self.clone() };
        match (
            changed.authenticate().and_then(|()| rule(&mut changed)).map_err(anyhow::Error::downcast::<Error>),
            answer,
        ) {
            (Ok(()), _) => *self = Self { caller: None, ..changed },
            (Err(Ok(due)), Err(refusal)) if due.code == refusal.code => {}
            (Err(Ok(due)), _) => bail!("it must be refused with {}, and got {answer:?}", due.code.name()),
            (Err(Err(objection)), _) => return Err(objection),
        }
        self.drop_deleted_parts();
        self.keep_time();
        Ok(())
    }

    pub(super) fn wait(&mut self, time: Duration) {
        self.now = self.now.plus(time);
        self.keep_time();
    }

    fn keep_time(&mut self) {
        let now = self.now;
        self.queues_mut().for_each(|queue| queue.keep_time(now));
    }

    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    fn topic(&self, name: &str) -> Result<&Topic> {
        Ok(self.topics.get(name).ok_or_else(|| Error::topic_not_found(name))?)
    }

    fn topic_mut(&mut self, name: &str) -> Result<&mut Topic> {
        Ok(self.topics.get_mut(name).ok_or_else(|| Error::topic_not_found(name))?)
    }

    fn queue(&self, topic: &str, name: &str) -> Result<&Queue> {
        Ok(self.topic(topic)?.queues.get(name).ok_or_else(|| Error::subscription_not_found(topic, name))?)
    }

    fn queue_mut(&mut self, topic: &str, name: &str) -> Result<&mut Queue> {
        Ok(self.topic_mut(topic)?.queues.get_mut(name).ok_or_else(|| Error::subscription_not_found(topic, name))?)
    }

    /// Every subscription, with its topic's name and its own.
    pub(super) fn queues(&self) -> impl Iterator<Item = (&String, &String, &Queue)> {
        self.topics.iter().flat_map(|(topic, it)| it.queues.iter().map(move |(name, queue)| (topic, name, queue)))
    }

    fn queues_mut(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.topics.values_mut().flat_map(|topic| topic.queues.values_mut())
    }

    /// Stores a message at the end of a partition, where the subscriptions that it is meant for get it.
    fn append(&mut self, topic: &str, partition: u32, message: Message, audience: Option<u64>, letter: Option<Letter>) {
        let (stored_at, topic) = (self.now, self.topics.get_mut(topic).expect("the rule has found it"));
        let (stored_at_uptime, partitions) = (self.uptime, topic.settings.partitions);
        let entry = Rc::new(Entry { message, stored_at, stored_at_uptime, partitions, audience, letter });
        let log = &mut topic.logs[partition as usize];
        let offset = log.take_offset();
        log.waiting.insert(offset, Waiting { entry, part_of: self.publisher.clone() });
        topic.release(partition);
        topic.queues.values_mut().for_each(|queue| queue.keep_time(stored_at));
        self.traffic = self.traffic.map(|messages| messages + 1);
    }

    /// Takes a message out of its log, and so from every subscription that had it or had it as a dead letter.
    fn remove(&mut self, topic: &str, place: Place) {
        self.topics.get_mut(topic).expect("the rule has found it").logs[place.0 as usize].entries.remove(&place.1);
        for (name, other) in &mut self.topics {
            for queue in other.queues.values_mut() {
                let was_job = name == topic && queue.jobs.remove(&place).is_some();
                let letter = (topic.to_owned(), place);
                let was_letter = queue.letters.remove(&letter).is_some();
                queue.preview.iter_mut().for_each(|preview| _ = preview.letters.remove(&letter));
                queue.totals.removed += u64::from(was_job) + u64::from(was_letter);
            }
        }
    }

    fn move_start(&mut self, topic: &str, partition: u32, start: u64) {
        let log = &mut self.topics.get_mut(topic).expect("the rule has found it").logs[partition as usize];
        let mut gone = BTreeSet::from_iter(log.pass_to(start).into_iter().map(|offset| (partition, offset)));
        gone.extend(
            self.topics[topic]
                .queues
                .values()
                .flat_map(|it| it.jobs.range((partition, 0)..(partition, start)).map(|job| job.0)),
        );
        gone.into_iter().for_each(|place| self.remove(topic, place));
    }
}

impl Topic {
    /// Whether retention or compaction may take a message while a step lasts.
    pub(crate) fn is_fleeting(&self) -> bool {
        let TopicSettings { compact, retention_bytes, .. } = self.settings;
        compact || retention_bytes > 0 || self.settings.age_limit().is_some_and(|limit| limit.as_secs() < 60)
    }

    fn log(&self, partition: u32) -> Result<&Log> {
        Ok(self.logs.get(partition as usize).ok_or_else(|| Error::new(ErrorCode::PartitionNotFound, ""))?)
    }

    fn numbered_logs(&self) -> impl Iterator<Item = (u32, &Log)> {
        (0..).zip(&self.logs)
    }
}

impl Log {
    /// Moves the start, and returns the offsets of the messages that it passes.
    fn pass_to(&mut self, start: u64) -> Vec<u64> {
        let offsets = Vec::from_iter(self.entries.range(..start).map(|(offset, _)| *offset));
        self.passed.extend(self.entries.extract_if(..start, |_, _| true));
        self.start = self.start.max(start);
        offsets
    }

    /// The messages among `offsets` that a plain reader gets, or else the group with this serial.
    fn read(&self, offsets: impl RangeBounds<u64>, reader: Option<u64>) -> impl Iterator<Item = (u64, &Entry)> {
        let all = self.entries.iter().filter(move |(offset, _)| offsets.contains(offset));
        all.filter(move |(_, entry)| entry.is_for(reader)).map(|(offset, entry)| (*offset, &**entry))
    }

    /// The offset that a position stands for, to a plain reader or to the one with this serial.
    fn resolve(&self, position: Position, reader: Option<u64>) -> Result<u64> {
        Ok(match position {
            Position::Earliest => self.start,
            Position::Latest => self.end,
            Position::Offset(Offset(offset)) => {
                refuse_if(!(self.start..=self.end).contains(&offset), ErrorCode::OffsetOutOfRange)?;
                offset
            }
            Position::Time(time) => {
                let found = self.read(.., reader).find(|(_, entry)| entry.time() >= time);
                found.map_or(self.end, |(offset, _)| offset)
            }
        })
    }

    /// Whether no message lies between two offsets, so that a reader gets the same from either.
    fn is_same_position(&self, one: u64, other: u64, reader: Option<u64>) -> bool {
        one.max(other) <= self.end && self.read(one.min(other)..one.max(other), reader).next().is_none()
    }
}

impl Entry {
    /// A message that is dated in the future must not spoil the lookups of those after it.
    fn time(&self) -> Timestamp {
        self.message.timestamp.map_or(self.stored_at, |dated| dated.min(self.stored_at))
    }

    fn is_delayed_for_long(&self) -> bool {
        self.message.deliver_at > Some(self.stored_at.plus(Duration::from_secs(600)))
    }

    fn is_letter_of(&self, queue: &Queue) -> bool {
        self.letter.as_ref().is_some_and(|letter| letter.sender == queue.serial)
    }

    fn is_for(&self, reader: Option<u64>) -> bool {
        self.audience.is_none() || self.audience == reader
    }
}

fn refuse_if(condition: bool, code: ErrorCode) -> Result<()> {
    if condition { Err(Error::new(code, "").into()) } else { Ok(()) }
}

/// The answer to a request that nothing speaks against.
fn accepted<T>(answer: &Answer<T>) -> Result<&T> {
    answer.as_ref().map_err(|error| anyhow!("it was refused with {}: {error}", error.code.name()))
}

fn same<T: PartialEq + Debug>(what: &str, seen: T, due: T) -> Result<()> {
    ensure!(seen == due, "{what}:\n     is {seen:?}\n    not {due:?}");
    Ok(())
}
