//! One subscription: where each of its messages stands, over all partitions.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use bytes::Bytes;
use tidelog_proto::subscription::{Condition, OnExhausted};
use tidelog_proto::wire::v1;
use tidelog_proto::{Message, SubscriptionSettings, Timestamp, duration_to_wire};

use super::sqs::SqsState;
use super::{Entry, Log, Place};

#[derive(Clone)]
pub(crate) struct Queue {
    pub(super) serial: u64,
    pub(crate) settings: SubscriptionSettings,
    pub(crate) is_temporary: bool,
    /// The messages that are not settled.
    pub(crate) jobs: BTreeMap<Place, Job>,
    /// Its dead letters, by their topic and their place there.
    pub(super) letters: BTreeMap<(String, Place), Fate>,
    /// Whether each message was meant for it that was there when its filter was changed.
    pub(super) verdicts: BTreeMap<Place, bool>,
    /// How many letters may yet return in this step. Room that they have once had is theirs, whatever arrives before them.
    pub(super) claimed: u64,
    /// Only the counts that add up over time.
    pub(super) totals: v1::Counts,
    /// A disaster has taken the totals, which go on from whatever the product says next.
    pub(super) has_lost_totals: bool,
    /// What the last dry run has shown.
    pub(crate) preview: Option<Preview>,
    /// The token in the receipts of the receives with each id.
    pub(super) receives: BTreeMap<String, u64>,
    pub(crate) sqs: SqsState,
}

#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub(super) entry: Rc<Entry>,
    pub(crate) stage: Stage,
    pub(super) attempts: u32,
    /// When its first attempt began.
    pub(super) first_delivered_at: Option<Timestamp>,
    /// Those of all its deliveries.
    pub(crate) receipts: Vec<String>,
    /// While it is sure of its [turn](super::turns), the keys that have been served since its own was.
    pub(super) passed_by: Option<BTreeSet<Bytes>>,
    /// What the SQS door has called it.
    pub(super) message_id: Option<String>,
    /// What the last nack or reject said.
    pub(super) note: String,
    /// Retention or compaction removes it at some point of the present step.
    pub(super) is_vanishing: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Stage {
    /// No worker holds it.
    Idle {
        due_at: Timestamp,
    },
    /// `holder` is the serial of the stream that it went to, or else the token of the answer.
    InFlight {
        receipt: String,
        holder: u64,
        until: Timestamp,
    },
    /// The open transaction with the name `by` has acked it, and holds it until its end.
    Acked {
        receipt: String,
        by: String,
    },
    Blocked,
    /// It is to become a dead letter.
    Leaving {
        reason: &'static str,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fate {
    Dead,
    /// It has been redriven, and waits for room.
    Returning,
}

#[derive(Clone)]
pub(crate) struct Preview {
    pub(crate) act: Act,
    pub(crate) bound: String,
    pub(super) jobs: BTreeSet<Place>,
    pub(super) letters: BTreeSet<(String, Place)>,
}

/// What can be previewed, and then be done within the bound of that preview.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Act {
    PurgeBacklog,
    PurgeLetters,
    Redrive,
}

impl Job {
    pub(super) fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle { .. })
    }

    pub(super) fn is_in_flight(&self) -> bool {
        matches!(self.stage, Stage::InFlight { .. } | Stage::Acked { .. })
    }

    pub(super) fn is_leaving(&self) -> bool {
        matches!(self.stage, Stage::Leaving { .. })
    }

    pub(super) fn priority(&self) -> u8 {
        self.entry.message.priority.unwrap_or(0)
    }
}

impl Queue {
    pub(super) fn new(serial: u64, settings: SubscriptionSettings, is_temporary: bool) -> Self {
        let (jobs, letters, verdicts, totals, receives, sqs) = Default::default();
        Self {
            serial,
            settings,
            is_temporary,
            jobs,
            letters,
            verdicts,
            claimed: 0,
            totals,
            has_lost_totals: false,
            preview: None,
            receives,
            sqs,
        }
    }

    pub(super) fn passes_filter(&self, message: &Message) -> bool {
        let passes = |condition: &Condition, values: Vec<&[u8]>| {
            let fits = |value: &&[u8]| {
                (condition.equals.is_empty() && condition.prefixes.is_empty())
                    || condition.equals.iter().any(|text| *value == text.as_bytes())
                    || condition.prefixes.iter().any(|text| value.starts_with(text.as_bytes()))
            };
            values.iter().any(fits) != condition.negate
        };
        let named = |name: &str| {
            let headers = message.headers.iter().filter(|header| header.name == name);
            headers.map(|header| header.value.as_deref().unwrap_or_default()).collect()
        };
        let filter = &self.settings.filter;
        filter.key.iter().all(|condition| passes(condition, Vec::from_iter(message.key.as_deref())))
            && filter.headers.iter().all(|(name, condition)| passes(condition, named(name)))
    }

    pub(super) fn is_meant(&self, entry: &Entry) -> bool {
        entry.audience.map_or_else(|| self.passes_filter(&entry.message), |audience| audience == self.serial)
    }

    /// The same by the filter of its time.
    pub(super) fn was_meant(&self, place: Place, entry: &Entry) -> bool {
        self.verdicts.get(&place).copied().unwrap_or_else(|| self.is_meant(entry))
    }

    pub(super) fn take_in(&mut self, place: Place, entry: &Rc<Entry>) {
        if self.was_meant(place, entry) {
            let stage = Stage::Idle { due_at: entry.message.deliver_at.unwrap_or_default() };
            let job = Job {
                entry: entry.clone(),
                stage,
                attempts: 0,
                first_delivered_at: None,
                receipts: Vec::new(),
                passed_by: entry.message.deliver_at.is_none().then(BTreeSet::new),
                message_id: None,
                note: String::new(),
                is_vanishing: false,
            };
            self.jobs.insert(place, job);
        }
    }

    /// Forgets all about one partition's messages, and takes those from `offset` on as new.
    pub(super) fn start_at(&mut self, (partition, offset): Place, log: &Log) {
        let before = self.jobs.extract_if(.., |place, _| place.0 == partition);
        let set_aside = Vec::from_iter(before.filter(|(place, _)| (offset..log.start).contains(&place.1)));
        set_aside.into_iter().for_each(|(place, job)| self.take_in(place, &job.entry));
        self.preview.iter_mut().for_each(|preview| preview.jobs.retain(|place| place.0 != partition));
        log.entries.range(offset..).for_each(|(offset, entry)| self.take_in((partition, *offset), entry));
    }

    /// The first offset that it can go back to. What has been set aside for it lies before the start.
    pub(super) fn first_kept(&self, partition: u32, log: &Log) -> u64 {
        self.jobs.range((partition, 0)..(partition, log.start)).next().map_or(log.start, |(place, _)| place.1)
    }

    pub(crate) fn awaits_letters(&self) -> bool {
        self.letters.values().any(|fate| *fate == Fate::Returning)
    }

    /// What counts toward `max_length`.
    pub(super) fn length(&self) -> u64 {
        self.jobs.values().filter(|job| !job.is_leaving()).count() as u64
    }

    pub(super) fn limit(&self) -> u64 {
        if self.settings.max_length == 0 { u64::MAX } else { self.settings.max_length }
    }

    pub(super) fn room(&self) -> u64 {
        self.limit().saturating_sub(self.length())
    }

    pub(super) fn places(&self, wanted: impl Fn(&Job) -> bool) -> Vec<Place> {
        self.jobs.iter().filter(|(_, job)| wanted(job)).map(|(place, _)| *place).collect()
    }

    pub(super) fn job(&mut self, place: Place) -> &mut Job {
        self.jobs.get_mut(&place).expect("the rule has found it")
    }

    /// The unsettled messages of the same key that must go first: those before it in its partition, and those from
    /// before a growth in any.
    pub(super) fn ahead_of(&self, place: Place) -> impl Iterator<Item = (&Place, &Job)> {
        let entry = &self.jobs[&place].entry;
        self.jobs.iter().filter(move |((partition, offset), other)| {
            let is_earlier = (*partition == place.0 && *offset < place.1) || other.entry.partitions < entry.partitions;
            let has_its_key = entry.message.key.is_some() && other.entry.message.key == entry.message.key;
            self.settings.is_keyed() && has_its_key && is_earlier && !other.is_leaving()
        })
    }

    /// Ends the deliveries whose time is over, and then expires what no worker holds.
    pub(super) fn keep_time(&mut self, now: Timestamp) {
        for place in self.places(|job| matches!(job.stage, Stage::InFlight { until, .. } if until <= now)) {
            self.fail(place, now);
        }
        let ttl = self.settings.ttl;
        let has_expired = |Entry { message, stored_at, .. }: &Entry| {
            let due_at = message.deliver_at.unwrap_or(*stored_at);
            message.expires_at.is_some_and(|at| at <= now) || (!ttl.is_zero() && due_at.plus(ttl) <= now)
        };
        for place in self.places(|job| job.is_idle() && has_expired(&job.entry)) {
            self.totals.expired += 1;
            self.dispose(place, self.settings.dead_letter_expired, "expired");
        }
    }

    /// An attempt has failed. Unless it was the last, the message comes again at `due_at`.
    pub(super) fn fail(&mut self, place: Place, due_at: Timestamp) {
        match self.settings.max_attempts {
            most @ 1.. if self.jobs[&place].attempts >= most => self.exhaust(place, "max_attempts"),
            _ => self.job(place).stage = Stage::Idle { due_at },
        }
    }

    pub(super) fn exhaust(&mut self, place: Place, reason: &'static str) {
        match self.settings.on_exhausted {
            OnExhausted::BlockKey => self.job(place).stage = Stage::Blocked,
            choice => {
                self.totals.dropped += u64::from(choice == OnExhausted::Drop);
                self.dispose(place, choice != OnExhausted::Drop, reason);
            }
        }
    }

    pub(super) fn dispose(&mut self, place: Place, as_dead_letter: bool, reason: &'static str) {
        match as_dead_letter {
            true => self.job(place).stage = Stage::Leaving { reason },
            false => drop(self.jobs.remove(&place)),
        }
    }

    /// Takes a delivery back, and its attempt with it.
    pub(super) fn recall(&mut self, place: Place, now: Timestamp) {
        let job = self.job(place);
        (job.stage, job.attempts) = (Stage::Idle { due_at: now }, job.attempts.saturating_sub(1));
    }

    /// The word for where a message stands, and when that ends.
    pub(super) fn state_of(&self, place: Place, now: Timestamp) -> (&'static str, Option<Timestamp>) {
        match self.jobs[&place].stage {
            Stage::Idle { due_at } if due_at > now => ("delayed", Some(due_at)),
            Stage::Idle { .. } if self.ahead_of(place).next().is_some() => ("behind", None),
            Stage::Idle { .. } => ("ready", None),
            Stage::InFlight { until, .. } => ("in_flight", Some(until)),
            Stage::Acked { .. } => ("in_flight", None),
            Stage::Blocked => ("blocked", None),
            Stage::Leaving { .. } => ("moving", None),
        }
    }

    pub(crate) fn in_state(&self, state: &str, now: Timestamp) -> Vec<Place> {
        self.jobs.keys().copied().filter(|place| self.state_of(*place, now).0 == state).collect()
    }

    pub(crate) fn counts(&self, now: Timestamp) -> v1::Counts {
        let count = |state| self.in_state(state, now).len() as u64;
        let returning = self.letters.values().filter(|fate| **fate == Fate::Returning).count() as u64;
        let oldest = self.jobs.values().map(|job| job.entry.stored_at).min();
        v1::Counts {
            ready: count("ready"),
            behind: count("behind"),
            in_flight: count("in_flight"),
            delayed: count("delayed"),
            blocked: count("blocked"),
            moving: count("moving") + returning,
            // Counts are compared at rest, when all that could move has moved.
            stuck: count("moving") + returning,
            backlog: self.jobs.len() as u64 + returning,
            dead_lettered: self.letters.len() as u64 - returning,
            oldest_age: oldest.map(|stored_at| duration_to_wire(now.since(stored_at))),
            scanning: false,
            acked: self.totals.acked,
            expired: self.totals.expired,
            overflowed: self.totals.overflowed,
            dropped: self.totals.dropped,
            removed: self.totals.removed,
            purged: self.totals.purged,
        }
    }
}
