//! What a worker holds, and what it has yet to tell its broker. No I/O and no clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tidelog_proto::batch::Records;
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{Error, Receipt, Result, StoredMessage, limits};
use tokio::time::Instant;

use super::settlement::Settlement;
use super::{Job, Outcome};

/// While so many settlements are unanswered, further ones gather into batches.
const SETTLEMENTS_IN_FLIGHT: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    #[default]
    Opening,
    Working,
    /// It wants no more messages, but some may be on their way.
    Stopping,
    /// None are.
    Stopped,
    Closing,
}

#[derive(Default)]
pub(super) struct Holdings {
    pub(super) phase: Phase,
    pub(super) ending: Option<Result<()>>,
    /// Messages are settled before they arrive, so none may be dropped here and no answer about them means anything.
    pub(super) is_at_most_once: bool,
    /// Not handed out yet, each with the receipt that it follows.
    inbox: VecDeque<(Job, Option<Receipt>)>,
    /// All that is unsettled, handed out or not, and when it came.
    held: BTreeMap<Receipt, Instant>,
    /// What has been given back, while a message that follows it may still be on its way here.
    given_back: BTreeSet<Receipt>,
    /// Those of them that the broker has answered about. Only its next messages can have been taken before.
    outdated: Vec<Receipt>,
    /// The first `sent` of them are on their way.
    unanswered: VecDeque<Settlement>,
    /// Whether the present stream has brought a run.
    has_runs: bool,
    sent: usize,
    answered: u64,
    stale: u64,
}

impl Holdings {
    pub(super) fn handle_received(&mut self, deliveries: Vec<v1::Delivery>, now: Instant) -> Result<()> {
        for delivery in deliveries {
            // The stream ends for any damage, and the broker delivers the messages again.
            delivery.verify()?;
            let v1::Delivery { message, receipt, attempt, follows, run, .. } = delivery;
            let (first, follows): (Receipt, _) =
                (receipt.parse()?, (!follows.is_empty()).then(|| follows.parse()).transpose()?);
            let mut hold = |receipt: Receipt, StoredMessage { partition, offset, message }| {
                self.held.insert(receipt, now);
                self.inbox.push_back((Job { partition, offset, message, attempt, receipt }, follows));
            };
            let Some(run) = run else {
                hold(first, message.ok_or_else(|| Error::unavailable("a delivery has no message"))?.into());
                continue;
            };
            let damaged = |cause| {
                Error::unavailable(format!("messages of partition {} arrived damaged: {cause}", first.partition))
            };
            for (receipt, record) in first.onward(run.count).zip(Records::of_run(run).map_err(damaged)?) {
                let message = record.map_err(damaged)?.1;
                hold(receipt, StoredMessage { partition: receipt.partition, offset: receipt.offset, message });
            }
            self.has_runs = true;
        }
        if !self.given_back.is_empty() {
            self.put_back_from(self.given_back.clone());
        }
        self.outdated.drain(..).for_each(|receipt| _ = self.given_back.remove(&receipt));
        Ok(())
    }

    /// The next job. If it must be `in_turn`, the next that follows no job which is still being worked on.
    pub(super) fn take(&mut self, in_turn: bool) -> Option<Job> {
        let is_free = |follows: &Option<Receipt>| !in_turn || follows.is_none_or(|it| !self.held.contains_key(&it));
        let place = self.inbox.iter().position(|(_, follows)| is_free(follows))?;
        self.inbox.remove(place).map(|(job, _)| job)
    }

    pub(super) fn has_waiting_jobs(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// Tells whether the link may be waiting for this.
    pub(super) fn settle(&mut self, receipt: Receipt, outcome: Outcome) -> bool {
        let was_idle = self.unanswered.len() == self.sent;
        if self.held.remove(&receipt).is_none() {
            self.stale += 1;
            return false;
        }
        let (action, duration, reason) = match outcome {
            Outcome::Ack => (Action::Ack, None, String::new()),
            Outcome::Nack { delay, reason } => (Action::Nack, delay.map(|it| it.min(limits::DELAY)), reason),
            Outcome::Reject { reason } => (Action::Reject, None, reason),
            Outcome::Release => (Action::Release, None, String::new()),
        };
        self.queue(action, duration, &reason[..reason.floor_char_boundary(limits::REASON_BYTES)], receipt);
        if action != Action::Ack {
            self.put_back_from([receipt].into());
        }
        was_idle
    }

    /// Asks for more time for all that came after `since`. The rest is left to its visibility timeout.
    pub(super) fn extend(&mut self, since: Option<Instant>) {
        if self.is_at_most_once || self.unanswered.iter().any(|it| it.action == Action::Extend) {
            return;
        }
        let (recent, overdue): (Vec<_>, Vec<_>) =
            self.held.iter().map(|(a, b)| (*a, *b)).partition(|(_, at)| Some(*at) >= since);
        recent.into_iter().for_each(|(receipt, _)| self.queue(Action::Extend, None, "", receipt));
        // Those that are not started have only waited, and are given back so that this costs them no attempt.
        let overdue: BTreeSet<_> = overdue.into_iter().map(|(receipt, _)| receipt).collect();
        let waiting = self.inbox.iter().map(|(job, _)| job.receipt).filter(|it| overdue.contains(it)).collect();
        self.put_back_from(waiting);
    }

    /// Gives back all that is not handed out.
    pub(super) fn put_back_all(&mut self) {
        self.put_back_from(self.inbox.iter().map(|(job, _)| job.receipt).collect());
    }

    /// Gives back those of `receipts` that are not handed out, and whatever waits here behind any of them.
    fn put_back_from(&mut self, mut receipts: BTreeSet<Receipt>) {
        if self.is_at_most_once {
            return;
        }
        let mut released = Vec::new();
        self.inbox.retain(|(job, follows)| {
            let goes = receipts.contains(&job.receipt) || follows.is_some_and(|it| receipts.contains(&it));
            if goes {
                receipts.insert(job.receipt);
                released.push(job.receipt);
            }
            !goes
        });
        for receipt in released {
            self.held.remove(&receipt);
            self.queue(Action::Release, None, "", receipt);
        }
    }

    fn queue(&mut self, action: Action, duration: Option<Duration>, reason: &str, receipt: Receipt) {
        if gives_back(action) {
            self.given_back.insert(receipt);
        }
        let is_unsent = self.unanswered.len() > self.sent;
        if !self.unanswered.back().is_some_and(|last| is_unsent && last.takes(action, duration, reason)) {
            self.unanswered.push_back(Settlement::new(action, duration, reason));
        }
        self.unanswered.back_mut().expect("there is one that takes it").push(receipt);
    }

    /// Queues a settlement of nothing, and returns the goal that its answer reaches.
    pub(super) fn queue_barrier(&mut self) -> u64 {
        self.unanswered.push_back(Settlement::new(Action::Release, None, ""));
        self.goal()
    }

    pub(super) fn poll_settlement(&mut self) -> Option<v1::Settlement> {
        let next = self.unanswered.get(self.sent).filter(|_| self.sent < SETTLEMENTS_IN_FLIGHT)?.to_wire(self.has_runs);
        self.sent += 1;
        Some(next)
    }

    pub(super) fn handle_settled(&mut self, stale: &[String]) {
        let Some(settlement) = self.unanswered.pop_front_if(|_| self.sent > 0) else { return };
        (self.sent, self.answered) = (self.sent - 1, self.answered + 1);
        if gives_back(settlement.action) {
            self.outdated.extend(settlement.receipts());
        }
        match settlement.action {
            _ if self.is_at_most_once => {}
            Action::Release => {}
            Action::Extend => self.put_back_from(stale.iter().filter_map(|receipt| receipt.parse().ok()).collect()),
            _ => self.stale += stale.len() as u64,
        }
    }

    /// What the stream brought may be on its way to another worker now. What is unanswered is said again on the next.
    pub(super) fn handle_stream_ended(&mut self) {
        (self.sent, self.has_runs) = (0, false);
        self.put_back_all();
    }

    /// What [`Holdings::has_reached`] takes to tell that all which has been said so far is answered.
    pub(super) fn goal(&self) -> u64 {
        self.answered + self.unanswered.len() as u64
    }

    pub(super) fn has_reached(&self, goal: u64) -> bool {
        self.answered >= goal
    }

    pub(super) fn take_stale(&mut self) -> u64 {
        std::mem::take(&mut self.stale)
    }
}

fn gives_back(action: Action) -> bool {
    matches!(action, Action::Nack | Action::Reject | Action::Release)
}

#[cfg(test)]
mod tests {
    use tidelog_proto::batch::{BatchBuilder, Compression};
    use tidelog_proto::{Message, Offset, Timestamp};

    use super::*;

    /// A holdings that has received offsets from 0 on, each following the offset that is given for it.
    fn holdings(follows: &[Option<u64>]) -> Holdings {
        let mut holdings = Holdings::default();
        receive(&mut holdings, 0, follows);
        holdings
    }

    fn receive(holdings: &mut Holdings, first: u64, follows: &[Option<u64>]) {
        let receipt = |offset| Receipt { partition: 0, offset: Offset(offset), token: 7 }.to_string();
        let deliveries = (first..).zip(follows).map(|(offset, follows)| v1::Delivery {
            message: Some(StoredMessage { partition: 0, offset: Offset(offset), message: Message::new("") }.into()),
            receipt: receipt(offset),
            attempt: 1,
            follows: follows.map(receipt).unwrap_or_default(),
            ..Default::default()
        });
        holdings.handle_received(deliveries.collect(), Instant::now()).unwrap();
    }

    fn said(holdings: &mut Holdings) -> Vec<(Action, Vec<u64>)> {
        let offsets =
            |it: &v1::Settlement| it.receipts.iter().map(|it| it.parse::<Receipt>().unwrap().offset.0).collect();
        std::iter::from_fn(|| holdings.poll_settlement()).map(|it| (it.action(), offsets(&it))).collect()
    }

    fn run_at(offset: u64, bodies: [&'static str; 3]) -> v1::Delivery {
        let mut builder = BatchBuilder::default();
        bodies.into_iter().for_each(|body| builder.push(&Message::new(body), Timestamp(5)));
        let records = builder.finish(Compression::None, None).records().unwrap();
        let receipt = Receipt { partition: 0, offset: Offset(offset), token: 7 }.to_string();
        v1::Delivery { receipt, attempt: 1, run: Some(records.run(0..records.size_bytes(), 3)), ..Default::default() }
    }

    #[test]
    fn a_run_is_settled_as_one_only_with_a_broker_that_knows_runs() {
        let mut holdings = Holdings::default();
        holdings.handle_received(vec![run_at(4, ["a", "b", "c"])], Instant::now()).unwrap();
        let jobs = [(); 3].map(|()| holdings.take(true).unwrap());
        assert_eq!((jobs[2].offset.0, jobs[2].message.body.as_deref()), (6, Some(&b"c"[..])));
        jobs.iter().for_each(|job| _ = holdings.settle(job.receipt, Outcome::Ack));
        let settlement = holdings.poll_settlement().unwrap();
        assert_eq!((settlement.receipts, settlement.counts), (vec!["0-4-7".to_owned()], vec![3]));
        holdings.handle_stream_ended();
        assert_eq!(said(&mut holdings), [(Action::Ack, vec![4, 5, 6])]);
    }

    #[test]
    fn a_run_with_a_flipped_byte_gives_no_job() {
        let (mut holdings, mut delivery) = (Holdings::default(), run_at(4, ["a", "b", "c"]));
        let records = &mut delivery.run.as_mut().unwrap().records;
        *records = records.iter().map(|byte| if *byte == b'c' { b'd' } else { *byte }).collect();
        let error = holdings.handle_received(vec![delivery], Instant::now()).unwrap_err();
        assert!(error.code.is_transient() && !holdings.has_waiting_jobs(), "{error}");
    }

    #[test]
    fn a_job_waits_for_the_one_it_follows_and_goes_back_if_that_fails() {
        let mut holdings = holdings(&[None, Some(0), None, Some(1), Some(2)]);
        let [first, other] = [(); 2].map(|()| holdings.take(true).unwrap());
        assert_eq!((first.offset.0, other.offset.0, holdings.take(true)), (0, 2, None));
        holdings.settle(first.receipt, Outcome::nack("no"));
        holdings.settle(other.receipt, Outcome::Ack);
        assert_eq!((holdings.take(true).unwrap().offset.0, holdings.take(false)), (4, None));
        assert_eq!(
            said(&mut holdings),
            [(Action::Nack, vec![0]), (Action::Release, vec![1, 3]), (Action::Ack, vec![2])]
        );
    }

    #[test]
    fn a_job_that_crosses_the_nack_of_the_one_it_follows_goes_back() {
        let mut holdings = holdings(&[None]);
        let first = holdings.take(true).unwrap();
        holdings.settle(first.receipt, Outcome::nack("no"));
        said(&mut holdings);
        holdings.handle_settled(&[]);
        receive(&mut holdings, 1, &[Some(0), Some(1)]);
        assert_eq!((holdings.take(false), said(&mut holdings)), (None, vec![(Action::Release, vec![1, 2])]));
        assert!(!holdings.given_back.contains(&first.receipt));
    }

    #[test]
    fn a_broken_stream_has_its_acks_repeated_and_its_unstarted_jobs_given_back() {
        let mut holdings = holdings(&[None; 3]);
        let jobs = [(); 2].map(|()| holdings.take(false).unwrap());
        jobs.iter().for_each(|job| _ = holdings.settle(job.receipt, Outcome::Ack));
        let goal = holdings.goal();
        assert_eq!(said(&mut holdings), [(Action::Ack, vec![0, 1])]);
        holdings.handle_stream_ended();
        assert_eq!(said(&mut holdings), [(Action::Ack, vec![0, 1]), (Action::Release, vec![2])]);
        assert!(!holdings.has_reached(goal));
        holdings.handle_settled(&[jobs[1].receipt.to_string()]);
        assert_eq!((holdings.has_reached(goal), holdings.take_stale()), (true, 1));
    }
}
