//! Delivering messages and settling them, by single calls and on a stream.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidelog_proto::access::Right;
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{ErrorCode, Receipt, StoredMessage, Timestamp};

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

/// To whom messages go, and how.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// What tells a stream or a session from all others.
    pub(super) stream: Option<u64>,
    pub(super) until: Timestamp,
    pub(super) several_per_key: bool,
}

impl Model {
    pub(crate) fn receive(&mut self, request: &v1::ReceiveRequest, answer: &Answer<v1::ReceiveResponse>) -> Result<()> {
        self.require_for_queue(Right::Consume, &request.topic, &request.subscription)?;
        self.doubt_turns();
        let (now, has_one_owner) = (self.now, self.shape.brokers == 1);
        let queue = self.queue_mut(&request.topic, &request.subscription)?;
        refuse_if(queue.settings.needs_stream(), ErrorCode::Conflict)?;
        let (deliveries, most) = (&accepted(answer)?.deliveries, request.max_messages as usize);
        let timeout = request.visibility_timeout.map(Duration::try_from).transpose()?;
        let until = now.plus(timeout.unwrap_or(queue.settings.visibility_timeout));
        ensure!(deliveries.iter().all(|it| it.first_delivered_at.is_some()), "a delivery lacks the time of the first");
        let receipts = deliveries.iter().map(|it| it.receipt.parse()).collect::<Answer<Vec<Receipt>>>()?;
        let (given, mut tokens) = (Vec::from_iter(receipts.iter().map(place_of)), BTreeMap::new());
        for Receipt { partition, token, .. } in receipts {
            same("the token of a partition's receipts", token, *tokens.entry(partition).or_insert(token))?;
            if !request.id.is_empty() {
                same("the token of an id", token, *queue.receives.entry(request.id.clone()).or_insert(token))?;
            }
        }

        let held = queue.receives.get(&request.id).map(|token| queue.held_by(*token)).unwrap_or_default();
        if held.iter().any(|place| !queue.jobs[place].is_vanishing || given.contains(place)) {
            return queue.repeat(&held, deliveries, most, until);
        }
        let ready = queue.surely_ready(now);
        ensure!(
            (ready.len().min(most)..=most).contains(&deliveries.len()),
            "{deliveries:?} came, and {ready:?} are ready"
        );
        queue.deliver(deliveries, Terms { stream: None, until, several_per_key: request.several_per_key }, now)?;
        if request.several_per_key && has_one_owner && deliveries.len() < most {
            let follows = |place: &Place| {
                let mut ahead = queue.ahead_of(*place).map(|(it, _)| given.contains(it)).peekable();
                ahead.peek().is_some() && ahead.all(|is_given| is_given) && queue.may_deliver(*place, &given, now)
            };
            let left = queue.places(|job| !job.is_vanishing).into_iter().find(follows);
            ensure!(left.is_none(), "the answer had room, and {left:?} did not follow the others of its key");
        }
        Ok(())
    }

    pub(crate) fn settle(&mut self, request: &v1::SettleRequest, answer: &Answer<v1::SettleResponse>) -> Result<()> {
        self.require_for_queue(Right::Consume, &request.topic, &request.subscription)?;
        let (now, queue) = (self.now, self.queue_mut(&request.topic, &request.subscription)?);
        let settlement = request.settlement.clone().unwrap_or_default();
        let is_plain = matches!(settlement.action(), Action::Ack | Action::Extend) && !settlement.cumulative;
        refuse_if(settlement.even_if_late && (queue.settings.is_keyed() || !is_plain), ErrorCode::InvalidArgument)?;
        queue.check_settlement(&settlement, &accepted(answer)?.stale, now)
    }

    /// A stream from its opening until nothing more comes.
    pub(crate) fn work(&mut self, open: &v1::Open, answer: &Answer<Vec<v1::Delivery>>) -> Result<()> {
        self.require_for_queue(Right::Consume, &open.topic, &open.subscription)?;
        self.doubt_turns();
        let (now, stream) = (self.now, Some(self.next_serial()));
        let (queue, deliveries) = (self.queue_mut(&open.topic, &open.subscription)?, accepted(answer)?);
        let credit = open.credit.map_or(0, |credit| credit.messages as usize);
        let may_go_alone = queue.has_last_chances();
        // It takes a moment to learn that a key's messages from before a growth have been settled.
        let is_prompt = |(place, job): &(&Place, &Job)| {
            let is_in_line =
                |(_, ahead): (_, &Job)| ahead.entry.partitions == job.entry.partitions && !ahead.is_vanishing;
            !job.is_vanishing && queue.ahead_of(**place).all(is_in_line)
        };
        let prompt = Vec::from_iter(queue.jobs.iter().filter(is_prompt).map(|(place, _)| *place));
        let until = now.plus(queue.settings.visibility_timeout);
        queue.deliver(deliveries, Terms { stream, until, several_per_key: false }, now)?;
        ensure!(queue.settings.at_most_once || deliveries.len() <= credit, "the stream got more than its credit");
        let left =
            prompt.into_iter().find(|place| queue.jobs.contains_key(place) && queue.may_deliver(*place, &[], now));
        let has_enough = deliveries.len() >= credit || (may_go_alone && !deliveries.is_empty());
        ensure!(left.is_none() || has_enough, "the stream had credit, and did not get {left:?}");
        Ok(())
    }

    /// The rest of its life. What it still holds at its end comes again at once.
    pub(crate) fn end_shift(&mut self, open: &v1::Open, Shift { deliveries, settled }: &Shift) -> Result<()> {
        let (now, queue) = (self.now, self.queue_mut(&open.topic, &open.subscription)?);
        if let Some((settlement, stale)) = settled {
            queue.check_settlement(settlement, stale, now)?;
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
    pub(super) fn surely_ready(&self, now: Timestamp) -> Vec<Place> {
        self.in_state("ready", now).into_iter().filter(|place| !self.jobs[place].is_vanishing).collect()
    }

    /// A message whose worker may have crashed on it gets its last attempt alone.
    pub(super) fn has_last_chances(&self) -> bool {
        self.jobs.values().any(|job| job.attempts > 0 && job.attempts + 1 == self.settings.max_attempts)
    }

    pub(super) fn held_by(&self, holder: u64) -> Vec<Place> {
        self.places(|job| matches!(job.stage, Stage::InFlight { holder: its, .. } if its == holder))
    }

    /// A message may follow those of its key that its worker's stream holds in the modes that need one, and otherwise
    /// only the `leaders`.
    fn may_deliver(&self, place: Place, leaders: &[Place], now: Timestamp) -> bool {
        let job = &self.jobs[&place];
        let may_follow = |(its_place, ahead): (&Place, &Job)| {
            let is_held = ahead.is_in_flight() && ahead.entry.partitions == job.entry.partitions;
            ((self.settings.needs_stream() || leaders.contains(its_place)) && is_held) || ahead.is_vanishing
        };
        matches!(job.stage, Stage::Idle { due_at } if due_at <= now) && self.ahead_of(place).all(may_follow)
    }

    pub(super) fn deliver(&mut self, deliveries: &[v1::Delivery], terms: Terms, now: Timestamp) -> Result<()> {
        let (ready, mut lowest, mut given) = (self.surely_ready(now), u8::MAX, Vec::new());
        for v1::Delivery { message, receipt, attempt, first_delivered_at, .. } in deliveries {
            let StoredMessage { partition, offset, message } = message.clone().unwrap_or_default().into();
            let (place, leaders) = ((partition, offset.0), if terms.several_per_key { &given[..] } else { &[] });
            let job = self.jobs.get(&place).with_context(|| format!("{place:?} came, and is not in the backlog"))?;
            ensure!(self.may_deliver(place, leaders, now), "{place:?} came, and is {:?}", self.state_of(place, now));
            same("a delivery", (&message, *attempt), (&job.entry.message, job.attempts + 1))?;
            // A run does not tell it.
            let first = job.first_delivered_at.filter(|_| job.attempts > 0).unwrap_or(now);
            same("when its first attempt began", first_delivered_at.map_or(first, Timestamp::from), first)?;
            // Those that follow the first of their key go with it, whatever their priority.
            if !terms.several_per_key || ready.contains(&place) {
                lowest = lowest.min(job.priority());
                self.take_turn(place, now)?;
            }
            given.push(place);
            let (holder, job) = (terms.stream.unwrap_or(receipt.parse::<Receipt>()?.token), self.job(place));
            job.stage = Stage::InFlight { receipt: receipt.clone(), holder, until: terms.until };
            (job.attempts, job.first_delivered_at, job.passed_by) = (*attempt, Some(first), None);
            job.receipts.push(receipt.clone());
            if self.settings.at_most_once {
                self.ack(place);
            }
        }
        let is_passed_over = |place: &Place| !given.contains(place) && self.jobs[place].priority() > lowest;
        let passed_over = Vec::from_iter(ready.into_iter().filter(is_passed_over));
        ensure!(passed_over.is_empty(), "a message of priority {lowest} came before {passed_over:?}");
        Ok(())
    }

    /// A receive with the id of an earlier one gets what that has still `held`, and nothing else.
    fn repeat(&mut self, held: &[Place], deliveries: &[v1::Delivery], most: usize, later: Timestamp) -> Result<()> {
        let sure = held.iter().filter(|place| !self.jobs[place].is_vanishing).count();
        ensure!((sure.min(most)..=most).contains(&deliveries.len()), "{deliveries:?} came, and its id holds {held:?}");
        let mut left = BTreeSet::from_iter(held);
        for v1::Delivery { message, receipt, attempt, first_delivered_at, .. } in deliveries {
            let StoredMessage { partition, offset, message } = message.clone().unwrap_or_default().into();
            let place = (partition, offset.0);
            ensure!(left.remove(&place), "{place:?} came, and its id holds {held:?}");
            let is_in_order = self.ahead_of(place).all(|(ahead, job)| !left.contains(ahead) || job.is_vanishing);
            ensure!(is_in_order, "{place:?} came before an earlier message of its key");
            let job = &self.jobs[&place];
            let Stage::InFlight { receipt: its, .. } = &job.stage else { unreachable!("it is held") };
            same(
                "a repeated delivery",
                (&message, receipt, *attempt, first_delivered_at.map(Timestamp::from)),
                (&job.entry.message, its, job.attempts, job.first_delivered_at),
            )?;
        }
        // The timeout starts again also for those that the answer has no room for.
        held.iter().for_each(|place| self.extend(*place, later));
        Ok(())
    }

    fn extend(&mut self, place: Place, later: Timestamp) {
        if let Stage::InFlight { until, .. } = &mut self.job(place).stage {
            *until = later;
        }
    }

    fn check_settlement(&mut self, settlement: &v1::Settlement, seen_stale: &[String], now: Timestamp) -> Result<()> {
        let (mut stale, mut seen_stale) = (self.settle(settlement, now)?, seen_stale.to_vec());
        [&mut stale, &mut seen_stale].into_iter().for_each(|receipts| receipts.sort());
        // What was settled as it was delivered may be acked all the same.
        if !(self.settings.at_most_once && settlement.action() == Action::Ack) {
            same("the stale receipts", seen_stale, stale)?;
        }
        Ok(())
    }

    /// The message that a receipt counts for, and its holder. If it `is_late`, it takes back one that nobody holds.
    fn claim(&mut self, receipt: &str, is_late: bool, now: Timestamp) -> Result<Option<(Place, u64)>> {
        let (parsed, until) = (receipt.parse::<Receipt>()?, now.plus(self.settings.visibility_timeout));
        let place = place_of(&parsed);
        let Some(job) = self.jobs.get_mut(&place) else { return Ok(None) };
        if is_late && job.is_idle() && !job.receipts.is_empty() {
            job.stage = Stage::InFlight { receipt: receipt.to_owned(), holder: parsed.token, until };
        }
        Ok(match &job.stage {
            Stage::InFlight { receipt: its, holder, .. } if is_late || its == receipt => Some((place, *holder)),
            _ => None,
        })
    }

    /// Returns the receipts that are stale.
    pub(super) fn settle(&mut self, settlement: &v1::Settlement, now: Timestamp) -> Result<Vec<String>> {
        let duration = settlement.duration.map(Duration::try_from).transpose()?;
        let (mut claimed, mut stale) = (BTreeMap::new(), Vec::new());
        for receipt in &settlement.receipts {
            match self.claim(receipt, settlement.even_if_late, now)? {
                Some((place, holder)) => _ = claimed.insert(place, holder),
                None => stale.push(receipt.clone()),
            }
        }
        for (place, holder) in claimed {
            match settlement.action() {
                Action::Ack if settlement.cumulative => {
                    let held = self.held_by(holder);
                    held.into_iter().filter(|it| ((place.0, 0)..=place).contains(it)).for_each(|it| self.ack(it));
                }
                Action::Ack | Action::Unspecified => self.ack(place),
                Action::Nack => self.nack(place, duration, &settlement.reason, now),
                Action::Reject => {
                    self.job(place).note = settlement.reason.clone();
                    self.exhaust(place, "rejected");
                }
                Action::Extend => self.extend(place, now.plus(duration.unwrap_or(self.settings.visibility_timeout))),
                Action::Release => self.recall(place, now),
            }
        }
        // A message that comes back takes the later ones of its key with it.
        for place in self.places(|job| job.is_in_flight()) {
            if self.settings.needs_stream() && self.ahead_of(place).any(|(_, ahead)| !ahead.is_in_flight()) {
                self.recall(place, now);
            }
        }
        Ok(stale)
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

pub(super) fn place_of(receipt: &Receipt) -> Place {
    (receipt.partition, receipt.offset.0)
}
