//! Delivering messages and settling them, by single calls and on a stream.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidelog_proto::access::Right;
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{ErrorCode, StoredMessage, Timestamp};

use super::queue::Job;
use super::{Answer, Model, Place, Queue, Stage, accepted, refuse_if, same};

/// What a worker's stream has seen between its opening and its end.
#[derive(Debug, Default)]
pub(crate) struct Shift {
    /// All that came until nothing more did. The worker then withdrew its credit.
    pub(crate) deliveries: Vec<v1::Delivery>,
    /// What it did with some of them, and the receipts that were called stale.
    pub(crate) settled: Option<(v1::Settlement, Vec<String>)>,
}

impl Model {
    pub(crate) fn receive(&mut self, request: &v1::ReceiveRequest, answer: &Answer<v1::ReceiveResponse>) -> Result<()> {
        self.require_for_queue(Right::Consume, &request.topic, &request.subscription)?;
        let (now, holder) = (self.now, self.next_serial());
        let queue = self.queue_mut(&request.topic, &request.subscription)?;
        refuse_if(queue.settings.needs_stream(), ErrorCode::Conflict)?;
        let (deliveries, ready) = (&accepted(answer)?.deliveries, queue.surely_ready(now));
        let most = request.max_messages as usize;
        ensure!(
            (ready.len().min(most)..=most).contains(&deliveries.len()),
            "{deliveries:?} came, and {ready:?} are ready"
        );
        queue.deliver(deliveries, holder, now)
    }

    pub(crate) fn settle(&mut self, request: &v1::SettleRequest, answer: &Answer<v1::SettleResponse>) -> Result<()> {
        self.require_for_queue(Right::Consume, &request.topic, &request.subscription)?;
        let (now, queue) = (self.now, self.queue_mut(&request.topic, &request.subscription)?);
        queue.settle(&request.settlement.clone().unwrap_or_default(), &accepted(answer)?.stale, now)
    }

    /// A stream from its opening until nothing more comes.
    pub(crate) fn work(&mut self, open: &v1::Open, answer: &Answer<Vec<v1::Delivery>>) -> Result<()> {
        self.require_for_queue(Right::Consume, &open.topic, &open.subscription)?;
        let (now, holder) = (self.now, self.next_serial());
        let (queue, deliveries) = (self.queue_mut(&open.topic, &open.subscription)?, accepted(answer)?);
        let credit = open.credit.map_or(0, |credit| credit.messages as usize);
        // A message whose worker may have crashed on it gets its last attempt alone.
        let may_go_alone =
            queue.jobs.values().any(|job| job.attempts > 0 && job.attempts + 1 == queue.settings.max_attempts);
        // It takes a moment to learn that a key's messages from before a growth have been settled.
        let is_prompt = |(place, job): &(&Place, &Job)| {
            let is_in_line =
                |(_, ahead): (_, &Job)| ahead.entry.partitions == job.entry.partitions && !ahead.is_vanishing;
            !job.is_vanishing && queue.ahead_of(**place).all(is_in_line)
        };
        let prompt = Vec::from_iter(queue.jobs.iter().filter(is_prompt).map(|(place, _)| *place));
        queue.deliver(deliveries, holder, now)?;
        ensure!(queue.settings.at_most_once || deliveries.len() <= credit, "the stream got more than its credit");
        let left = prompt.into_iter().find(|place| queue.jobs.contains_key(place) && queue.may_deliver(*place, now));
        let has_enough = deliveries.len() >= credit || (may_go_alone && !deliveries.is_empty());
        ensure!(left.is_none() || has_enough, "the stream had credit, and did not get {left:?}");
        Ok(())
    }

    /// The rest of its life. What it still holds at its end comes again at once.
    pub(crate) fn end_shift(&mut self, open: &v1::Open, Shift { deliveries, settled }: &Shift) -> Result<()> {
        let (now, queue) = (self.now, self.queue_mut(&open.topic, &open.subscription)?);
        if let Some((settlement, stale)) = settled {
            queue.settle(settlement, stale, now)?;
        }
        let is_its = |receipt: &String| deliveries.iter().any(|it| it.receipt == *receipt);
        let held = queue.places(|job| matches!(&job.stage, Stage::InFlight { receipt, .. } if is_its(receipt)));
        // A message that waited behind another of its key has not had its turn.
        let (waiting, first): (Vec<_>, _) = held.into_iter().partition(|place| queue.ahead_of(*place).next().is_some());
        waiting.into_iter().for_each(|place| queue.recall(place, now));
        first.into_iter().for_each(|place| queue.fail(place, now));
        Ok(())
    }
}

impl Queue {
    fn surely_ready(&self, now: Timestamp) -> Vec<Place> {
        self.in_state("ready", now).into_iter().filter(|place| !self.jobs[place].is_vanishing).collect()
    }

    /// In the modes that need a stream, a message may follow those of its key that the worker holds.
    fn may_deliver(&self, place: Place, now: Timestamp) -> bool {
        let job = &self.jobs[&place];
        let may_follow = |(_, ahead): (_, &Job)| {
            let is_held = ahead.is_in_flight() && ahead.entry.partitions == job.entry.partitions;
            (self.settings.needs_stream() && is_held) || ahead.is_vanishing
        };
        matches!(job.stage, Stage::Idle { due_at } if due_at <= now) && self.ahead_of(place).all(may_follow)
    }

    fn deliver(&mut self, deliveries: &[v1::Delivery], holder: u64, now: Timestamp) -> Result<()> {
        let (mut passed_over, mut lowest) = (self.surely_ready(now), u8::MAX);
        for v1::Delivery { message, receipt, attempt, .. } in deliveries {
            let StoredMessage { partition, offset, message } = message.clone().unwrap_or_default().into();
            let place = (partition, offset.0);
            let job = self.jobs.get(&place).with_context(|| format!("{place:?} came, and is not in the backlog"))?;
            ensure!(self.may_deliver(place, now), "{place:?} came, and is {:?}", self.state_of(place, now));
            same("a delivery", (&message, *attempt), (&job.entry.message, job.attempts + 1))?;
            lowest = lowest.min(job.priority());
            passed_over.retain(|other| *other != place);
            let (until, job) = (now.plus(self.settings.visibility_timeout), self.job(place));
            (job.stage, job.attempts) = (Stage::InFlight { receipt: receipt.clone(), holder, until }, *attempt);
            if self.settings.at_most_once {
                self.ack(place);
            }
        }
        passed_over.retain(|place| self.jobs[place].priority() > lowest);
        ensure!(passed_over.is_empty(), "a message of priority {lowest} came before {passed_over:?}");
        Ok(())
    }

    fn settle(&mut self, settlement: &v1::Settlement, seen_stale: &[String], now: Timestamp) -> Result<()> {
        let duration = settlement.duration.map(Duration::try_from).transpose()?;
        let holding = |receipt: &String| {
            self.jobs.iter().find_map(|(place, job)| match &job.stage {
                Stage::InFlight { receipt: its, holder, .. } if its == receipt => Some((*place, *holder)),
                _ => None,
            })
        };
        let mut stale: Vec<_> = settlement.receipts.iter().filter(|receipt| holding(receipt).is_none()).collect();
        let mut seen_stale = Vec::from_iter(seen_stale);
        [&mut stale, &mut seen_stale].into_iter().for_each(|receipts| receipts.sort());
        // What was settled as it was delivered may be acked all the same.
        if !(self.settings.at_most_once && settlement.action() == Action::Ack) {
            same("the stale receipts", seen_stale, stale)?;
        }
        for (place, holder) in Vec::from_iter(settlement.receipts.iter().filter_map(holding)) {
            match settlement.action() {
                Action::Ack if settlement.cumulative => {
                    let held =
                        self.places(|job| matches!(job.stage, Stage::InFlight { holder: its, .. } if its == holder));
                    held.into_iter().filter(|it| ((place.0, 0)..=place).contains(it)).for_each(|it| self.ack(it));
                }
                Action::Ack | Action::Unspecified => self.ack(place),
                Action::Nack => self.nack(place, duration, &settlement.reason, now),
                Action::Reject => {
                    self.job(place).note = settlement.reason.clone();
                    self.exhaust(place, "rejected");
                }
                Action::Extend => {
                    let later = now.plus(duration.unwrap_or(self.settings.visibility_timeout));
                    if let Stage::InFlight { until, .. } = &mut self.job(place).stage {
                        *until = later;
                    }
                }
                Action::Release => self.recall(place, now),
            }
        }
        // A message that comes back takes the later ones of its key with it.
        for place in self.places(|job| job.is_in_flight()) {
            if self.settings.needs_stream() && self.ahead_of(place).any(|(_, ahead)| !ahead.is_in_flight()) {
                self.recall(place, now);
            }
        }
        Ok(())
    }

    pub(super) fn nack(&mut self, place: Place, delay: Option<Duration>, note: &str, now: Timestamp) {
        let backoff = self.settings.backoff_after(self.jobs[&place].attempts);
        self.job(place).note = note.to_owned();
        self.fail(place, now.plus(delay.unwrap_or(backoff)));
    }

    pub(super) fn ack(&mut self, place: Place) {
        self.jobs.remove(&place);
        self.totals.acked += 1;
    }
}
