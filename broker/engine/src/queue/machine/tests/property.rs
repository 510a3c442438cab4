//! Holds every mode and option to the model.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tidelog_metadata::Floor;
use tidelog_proto::subscription::{Condition, Filter, Mode, OnExhausted, Overflow, SubscriptionSettings};
use tidelog_proto::wire::queue::v1::Clearing;
use tidelog_proto::{Offset, Timestamp};

use super::super::{Capacity, Facts, Verdict};
use super::model::Model;
use super::rig::{Rig, worker};

/// Small enough that lines are parked, keys become dormant, reads are split and timers are merged.
const TIGHT: Capacity = Capacity {
    tried: 999,
    condemned: 1,
    keys: 999,
    awake: 1,
    dormant: 2,
    known: 999,
    line: 3,
    offers: 999,
    timer_buckets: 2,
    read: 3,
};

#[derive(Clone, Debug)]
struct Draft {
    key: u64,
    priority: u8,
    delay: Option<Duration>,
    ttl: Option<Duration>,
    passes: bool,
}

/// A number picks among what there is at the time.
#[derive(Clone, Debug)]
enum Step {
    Publish(Vec<Draft>),
    Take { worker: usize, most: usize },
    TakeAll,
    Settle(usize, Verdict),
    Wait(Duration),
    Join,
    Leave(usize),
    Cancel(usize),
    FinishMoves,
    Clear(Clearing),
    SetTtl(Option<Duration>),
    Seek(usize),
    RemoveOne,
    Checkpoint,
    TakeOver,
}

fn time() -> impl Strategy<Value = Duration> {
    prop_oneof![4 => 1..12u64, 1 => 200..210u64].prop_map(|tenths| Duration::from_millis(100 * tenths))
}

fn sometimes<T: std::fmt::Debug>(value: impl Strategy<Value = T>) -> impl Strategy<Value = Option<T>> {
    proptest::option::weighted(0.25, value)
}

fn any_settings() -> impl Strategy<Value = SubscriptionSettings> {
    let mode = select(vec![Mode::Shared, Mode::Fifo, Mode::KeyShared, Mode::Exclusive]);
    let on_exhausted = select(vec![OnExhausted::DeadLetter, OnExhausted::BlockKey, OnExhausted::Drop]);
    let length = sometimes((1..8u64, select(vec![Overflow::DropOldest, Overflow::Reject])));
    let switches = (any::<[bool; 3]>(), proptest::bool::weighted(0.1));
    (mode, on_exhausted, 0..4u32, time(), sometimes(time()), length, switches).prop_map(
        |(
            mode,
            on_exhausted,
            max_attempts,
            backoff,
            ttl,
            length,
            ([is_filtered, expired, overflowed], at_most_once),
        )| SubscriptionSettings {
            mode,
            on_exhausted: if mode == Mode::Shared && on_exhausted == OnExhausted::BlockKey {
                OnExhausted::DeadLetter
            } else {
                on_exhausted
            },
            max_attempts,
            backoff,
            visibility_timeout: Duration::from_secs(1),
            ttl: ttl.unwrap_or_default(),
            max_length: length.map_or(0, |(most, _)| most),
            overflow: length.map_or(Overflow::DropOldest, |(_, overflow)| overflow),
            filter: Filter { key: is_filtered.then(Condition::default), ..Default::default() },
            dead_letter_expired: expired,
            dead_letter_overflowed: overflowed,
            at_most_once,
            ..SubscriptionSettings::new("t", "s")
        },
    )
}

fn any_step() -> impl Strategy<Value = Step> {
    let draft =
        (0..4u64, sometimes(1..10u8), sometimes(time()), sometimes(time()), proptest::bool::weighted(0.8)).prop_map(
            |(key, priority, delay, ttl, passes)| Draft { key, priority: priority.unwrap_or(0), delay, ttl, passes },
        );
    let verdict = prop_oneof![
        3 => proptest::bool::weighted(0.3).prop_map(|is_cumulative| Verdict::Ack { is_cumulative }),
        3 => proptest::option::of(prop_oneof![Just(Duration::ZERO), time()]).prop_map(|delay| Verdict::Nack { delay, note: None }),
        1 => Just(Verdict::Reject { note: None }),
        1 => proptest::option::of(time()).prop_map(|by| Verdict::Extend { by }),
        1 => Just(Verdict::Release),
    ];
    let pick = || 0..100usize;
    prop_oneof![
        5 => proptest::collection::vec(draft, 1..6).prop_map(Step::Publish),
        8 => (pick(), 1..5usize).prop_map(|(worker, most)| Step::Take { worker, most }),
        12 => (0..6usize, verdict).prop_map(|(age, verdict)| Step::Settle(age, verdict)),
        4 => time().prop_map(Step::Wait),
        10 => select(vec![Step::TakeAll, Step::Join, Step::FinishMoves, Step::Clear(Clearing::Redrive), Step::RemoveOne, Step::Checkpoint, Step::TakeOver, Step::TakeOver]),
        1 => select(vec![Clearing::PurgeBacklog, Clearing::PurgeDeadLetters]).prop_map(Step::Clear),
        1 => proptest::option::of(time()).prop_map(Step::SetTtl),
        3 => prop_oneof![pick().prop_map(Step::Leave), pick().prop_map(Step::Cancel), pick().prop_map(Step::Seek)],
    ]
}

fn expiry((due_at, own): (Timestamp, Option<Duration>), ttl: Duration) -> Option<Timestamp> {
    own.into_iter().chain((!ttl.is_zero()).then_some(ttl)).min().map(|ttl| due_at.plus(ttl))
}

struct Trial {
    settings: SubscriptionSettings,
    rig: Rig,
    model: Model,
    log: Rc<RefCell<Vec<Option<Facts>>>>,
    /// When each message is due, and its own time to live.
    lives: Vec<(Timestamp, Option<Duration>)>,
    receipts: Vec<(u64, u64)>,
    joined: u64,
}

impl Trial {
    fn new(settings: SubscriptionSettings) -> Self {
        let log = Rc::<RefCell<Vec<Option<Facts>>>>::default();
        let shared = log.clone();
        let mut rig = Rig::new(settings.clone(), TIGHT, move |offset| shared.borrow()[offset as usize]);
        rig.workers = vec![worker(1), worker(2)];
        Self {
            model: Model::new(settings.clone(), rig.now),
            settings,
            rig,
            log,
            lives: Vec::new(),
            receipts: Vec::new(),
            joined: 2,
        }
    }

    fn apply(&mut self, step: Step) {
        let (now, Self { rig, model, .. }) = (self.rig.now, &mut *self);
        match step {
            Step::Publish(drafts) => drafts.iter().for_each(|draft| self.publish(draft)),
            Step::Take { worker, most } => _ = self.take(worker, most),
            Step::TakeAll => {
                while (0..self.rig.workers.len()).filter(|worker| self.take(*worker, 4) > 0).count() > 0 {}
                assert_eq!(self.model.deliverable(), [0; 0], "these are offered to nobody");
            }
            Step::Settle(age, verdict) => {
                if let Some(&(offset, token)) = self.receipts.iter().nth_back(age) {
                    let stale = self.rig.queue.handle_verdict(&verdict, &[(offset, token)], now);
                    assert_eq!(stale.is_empty(), self.model.settle(offset as usize, token, &verdict));
                }
            }
            Step::Wait(time) => (rig.now, model.now) = (now.plus(time), now.plus(time)),
            Step::Join => {
                self.joined += 1;
                self.rig.workers.push(worker(self.joined));
            }
            Step::Leave(pick) if rig.workers.len() > 1 => {
                let gone = rig.workers.remove(pick % rig.workers.len());
                rig.queue.handle_worker_gone(gone, now);
                model.drop_worker(gone);
            }
            Step::Cancel(pick) if rig.end > 0 => {
                let offset = pick % model.rows.len();
                assert_eq!(rig.queue.handle_cancel(&[offset as u64].into(), now), model.cancel(offset));
            }
            Step::FinishMoves => {
                rig.finish_moves();
                model.finish_moves();
            }
            Step::Clear(what) => {
                let (count, reach) = rig.queue.preview(what, None);
                assert_eq!([count, rig.queue.handle_clear(what, Some(&reach), now)], [model.clear(what); 2]);
            }
            Step::SetTtl(ttl) => {
                self.settings.ttl = ttl.unwrap_or_default();
                self.rig.alter(self.settings.clone());
                for (offset, facts) in self.log.borrow_mut().iter_mut().enumerate() {
                    facts.iter_mut().for_each(|it| it.expires_at = expiry(self.lives[offset], self.settings.ttl));
                }
                self.model.alter(self.settings.clone(), &self.log.borrow());
            }
            Step::Seek(pick) => {
                let to = rig.start + pick as u64 % (rig.end - rig.start + 1);
                rig.handle_floor(Floor { generation: rig.queue.floor().generation + 1, offset: Offset(to) });
                model.seek(to as usize);
            }
            Step::RemoveOne if rig.start < rig.end => {
                rig.start += 1;
                model.remove_before(rig.start as usize);
            }
            Step::Checkpoint => rig.store(true),
            Step::TakeOver => rig.take_over(),
            Step::Leave(_) | Step::Cancel(_) | Step::RemoveOne => {}
        }
        self.compare();
    }

    fn publish(&mut self, &Draft { key, priority, delay, ttl, passes }: &Draft) {
        let due_at = delay.map(|delay| self.rig.now.plus(delay));
        let life = (due_at.unwrap_or(self.rig.now), ttl);
        self.lives.push(life);
        let expires_at = expiry(life, self.settings.ttl);
        let facts = Facts { offset: self.rig.end, key, priority, due_at, expires_at };
        let facts = (passes || self.settings.filter.is_empty()).then_some(facts);
        self.log.borrow_mut().push(facts);
        self.rig.append(1);
        self.model.publish(facts);
    }

    fn take(&mut self, pick: usize, most: usize) -> usize {
        // Where single requests are allowed, one more choice stands for them.
        let choices = self.rig.workers.len() + usize::from(!self.settings.needs_stream());
        let taker = self.rig.taker(self.rig.workers.get(pick % choices).copied(), most);
        let delivered = self.rig.take(&taker);
        if !self.settings.needs_stream() {
            assert_eq!(delivered.iter().map(|it| it.offset as usize).collect::<Vec<_>>(), self.model.next_for(&taker));
        }
        for it in &delivered {
            assert!(self.settings.mode != Mode::Exclusive || taker.worker == Some(self.rig.workers[0]));
            self.model.deliver(it.offset as usize, &taker);
            assert_eq!(it.attempt, self.model.rows[it.offset as usize].attempts);
            self.receipts.push((it.offset, taker.token));
        }
        self.compare();
        delivered.len()
    }

    fn compare(&mut self) {
        self.rig.catch_up();
        self.rig.store(false);
        self.model.advance();
        let mut takers = self.rig.workers.iter().copied().map(Some).chain([None]);
        assert!(takers.all(|worker| self.rig.queue.offer(worker) <= self.rig.queue.standing().best));
        assert_eq!(self.rig.queue.counts(), self.model.counts());
        assert_eq!(self.rig.queue.length_before(self.rig.end).certain, self.model.length());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_queue_does_what_the_model_does(settings in any_settings(), steps in proptest::collection::vec(any_step(), 0..80)) {
        let mut trial = Trial::new(settings);
        trial.compare();
        steps.into_iter().chain([Step::TakeOver, Step::TakeAll]).for_each(|step| trial.apply(step));
    }
}
