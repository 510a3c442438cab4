//! The producer's task: moves batches from the buffer through each partition's pipeline onto a link, and keeps time.
//!
//! An event costs work for its own partition only. All partitions are visited only when owners have changed.
//!
//! A frozen or cut-off owner breaks no connection, so while answers are overdue the topic is looked up through other
//! brokers, and a sending is given up on as soon as its partition has a higher epoch.
//!
//! When an owner says that the topic has grown, no further batch leaves the buffer until all that have left it are
//! stored or refused. Then the refused ones and the buffer are routed again together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tidelog_env::backoff::Backoff;
use tidelog_proto::batch::Batch;
use tidelog_proto::units::format_duration;
use tidelog_proto::wire::batch::v1::{PublishRequest, Target};
use tidelog_proto::{Acks, Error, ErrorCode, ProducerId, Published, Result, limits};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::buffer::{Filling, Ticket};
use super::link::{Event, EventKind, Link};
use super::pipeline::{Pipeline, Tag};
use super::{ProducerOptions, Shared};
use crate::brokers::{RETRIES, no_answer};
use crate::routes::{Route, Routes};

/// An answer that takes this long may be one that never comes.
const OVERDUE: Duration = Duration::from_millis(200);

/// How often links are checked while answers are awaited, and so how often an overdue one causes a lookup.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// How often a producer that has heard of a growth looks whether it can route again.
const GROWTH_INTERVAL: Duration = Duration::from_millis(5);

struct Sealed {
    batch: Batch,
    ticket: Ticket,
}

/// One partition.
struct Lane {
    pipeline: Pipeline<Sealed>,
    /// The route of the latest sending. All that are unanswered took the same.
    route: Option<Route>,
    backoff: Backoff,
    paused_until: Option<Instant>,
    has_deadline_timer: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Resume(u32),
    Deadline(u32),
    CheckLinks,
    RouteAgain,
}

pub(super) struct Driver {
    shared: Arc<Shared>,
    routes: Arc<Routes>,
    options: ProducerOptions,
    producer_id: Option<ProducerId>,
    lanes: Vec<Lane>,
    links: BTreeMap<Arc<str>, Link>,
    events: mpsc::UnboundedSender<Event>,
    timers: BTreeSet<(Instant, Timer)>,
    has_check_timer: bool,
    routed_by: u32,
    /// The batches that were refused because the topic has grown, in order within each partition.
    displaced: Vec<(u32, Batch, Ticket)>,
    next_tag: Tag,
}

impl Driver {
    pub(super) async fn run(shared: Arc<Shared>, routes: Arc<Routes>, options: ProducerOptions) {
        let (events, mut incoming) = mpsc::unbounded_channel();
        let mut owners = routes.watch();
        let producer_id = ProducerId(routes.brokers.env.random.next_u64() >> 1);
        let mut driver = Self {
            shared: shared.clone(),
            routes,
            options,
            producer_id: (options.acks == Acks::Majority).then_some(producer_id),
            lanes: Vec::new(),
            links: BTreeMap::new(),
            events,
            timers: BTreeSet::new(),
            has_check_timer: false,
            routed_by: shared.buffer.lock().routed_by(),
            displaced: Vec::new(),
            next_tag: 0,
        };
        let mut alarm = std::pin::pin!(sleep_until(Instant::now()));
        loop {
            let next_timer = driver.timers.first().map(|(at, _)| *at);
            if let Some(at) = next_timer.filter(|at| *at != alarm.deadline()) {
                alarm.as_mut().reset(at);
            }
            tokio::select! {
                biased;
                Ok(()) = owners.changed() => driver.follow_owners(),
                () = &mut alarm, if next_timer.is_some() => driver.fire_timers(),
                Some(event) = incoming.recv() => driver.handle(event),
                () = shared.woken.notified() => {}
            }
            // After every event, or the answers of a busy partition could keep a quiet one's message waiting.
            driver.take_new_batches();
        }
    }

    fn take_new_batches(&mut self) {
        let woken = self.shared.buffer.lock().take_woken();
        for partition in woken {
            self.lanes.resize_with(self.lanes.len().max(partition as usize + 1), || Lane {
                pipeline: Pipeline::new(self.producer_id),
                route: None,
                backoff: RETRIES,
                paused_until: None,
                has_deadline_timer: false,
            });
            self.advance(partition);
        }
    }

    fn handle(&mut self, Event { address, kind }: Event) {
        let Some(link) = self.links.get_mut(&address) else { return };
        match kind {
            EventKind::Answered(tag, answer) => {
                if let Some((partition, _)) = link.unanswered.remove(&tag) {
                    link.answered_at = Instant::now();
                    self.answer(partition, tag, answer);
                    self.advance(partition);
                }
            }
            EventKind::Ended(first_tag, error) if first_tag == link.first_tag => self.end_link(&address, &error),
            EventKind::Ended(..) => {}
        }
    }

    fn end_link(&mut self, address: &str, error: &Error) {
        let Some(link) = self.links.remove(address) else { return };
        if !link.unanswered.is_empty() {
            tracing::debug!(broker = address, %error, "a publish stream broke");
            link.broker.mark_unreachable();
        }
        for (tag, (partition, _)) in &link.unanswered {
            self.answer(*partition, *tag, Err(error.clone()));
        }
        link.unanswered.into_values().for_each(|(partition, _)| self.advance(partition));
    }

    fn answer(&mut self, partition: u32, tag: Tag, answer: Result<Published>) {
        let lane = &mut self.lanes[partition as usize];
        match &answer {
            Ok(_) => lane.backoff.reset(),
            Err(error) if error.code.is_transient() && lane.paused_until.is_none() => {
                let resume_at = Instant::now() + lane.backoff.next_pause(&self.routes.brokers.env);
                lane.paused_until = Some(resume_at);
                self.timers.insert((resume_at, Timer::Resume(partition)));
                self.shared.buffer.lock().move_on_from(partition);
                self.routes.refresh();
            }
            Err(_) => {}
        }
        lane.pipeline.handle_answer(tag, answer, |Sealed { batch, ticket }, at| {
            let part =
                |keep: &dyn Fn(u32) -> bool| batch.retain(keep).ok().flatten().expect("the producer has built it");
            let [first, second] = self.shared.buffer.lock().split(partition, ticket, at, batch.message_count());
            [
                Sealed { batch: part(&|index| index < at), ticket: first },
                Sealed { batch: part(&|index| index >= at), ticket: second },
            ]
        });
    }

    /// Does all that can be done for a partition without waiting.
    fn advance(&mut self, partition: u32) {
        let lane = &mut self.lanes[partition as usize];
        let mut settled = false;
        while let Some((sealed, outcome)) = lane.pipeline.poll_outcome() {
            if outcome.as_ref().is_err_and(|error| error.code == ErrorCode::TopicGrew) {
                self.timers.extend(self.displaced.is_empty().then(|| (Instant::now(), Timer::RouteAgain)));
                self.displaced.push((partition, sealed.batch, sealed.ticket));
                continue;
            }
            self.shared.buffer.lock().settle(partition, sealed.ticket, outcome);
            settled = true;
        }
        if settled {
            self.shared.settled.notify_waiters();
        }
        let link = lane.route.as_ref().and_then(|route| self.links.get(&route.broker.address));
        let is_crowded = link.is_some_and(Link::is_crowded);
        while lane.pipeline.has_room() && self.displaced.is_empty() {
            // A batch cannot grow in a link's queue. Here it can, until the outcome of the one before it brings us back.
            if is_crowded && lane.pipeline.oldest().is_some() && !self.shared.buffer.lock().has_full_batch(partition) {
                break;
            }
            let Some(Filling { builder, ticket }) = self.shared.buffer.lock().take_batch(partition) else { break };
            let (messages, compression) = (builder.message_count(), self.options.compression);
            lane.pipeline.push(messages, |stamp| Sealed { batch: builder.finish(compression, stamp), ticket });
        }
        let Some(deadline) = lane.pipeline.oldest().map(|sealed| sealed.ticket.deadline) else { return };
        if !std::mem::replace(&mut lane.has_deadline_timer, true) {
            self.timers.insert((deadline, Timer::Deadline(partition)));
        }
        // A batch that ran out of time in the buffer is not sent, so that its failure is a certain one.
        if lane.paused_until.is_none() && deadline > Instant::now() {
            self.send(partition);
        }
    }

    fn send(&mut self, partition: u32) {
        let (lane, route) = (&mut self.lanes[partition as usize], self.routes.route(partition));
        let could_overtake = lane.route.as_ref().is_some_and(|earlier| !earlier.is_in_line_with(&route));
        if could_overtake && lane.pipeline.unanswered().next().is_some() {
            return;
        }
        while let Some((Sealed { batch, .. }, stamp)) = lane.pipeline.poll_send(self.next_tag) {
            if batch.producer() != stamp {
                *batch = batch.clone().stamped(stamp);
            }
            let target = Some(Target { routed_by: self.routed_by, ..self.routes.target(partition, &route) });
            let publish = PublishRequest { target, batch: batch.clone().into(), acks: self.options.acks.to_wire() };
            let open = || Link::open(route.broker.clone(), self.next_tag, self.events.clone());
            self.links.entry(route.broker.address.clone()).or_insert_with(open).send(self.next_tag, partition, publish);
            self.next_tag += 1;
            if !std::mem::replace(&mut self.has_check_timer, true) {
                self.timers.insert((Instant::now() + CHECK_INTERVAL, Timer::CheckLinks));
            }
        }
        lane.route = Some(route);
    }

    fn fire_timers(&mut self) {
        let now = Instant::now();
        while let Some(&(at, timer)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.pop_first();
            match timer {
                Timer::Resume(partition) => {
                    self.lanes[partition as usize].paused_until.take_if(|until| *until == at);
                    self.advance(partition);
                }
                Timer::Deadline(partition) => self.check_deadline(partition, now),
                Timer::CheckLinks => self.check_links(now),
                Timer::RouteAgain => self.route_again(now),
            }
        }
    }

    fn route_again(&mut self, now: Instant) {
        let partitions = self.routes.partitions();
        // Without the new number, batches that are out of time still have to get into a pipeline to fail there.
        let is_due = partitions > self.routed_by || self.displaced.iter().any(|(.., ticket)| ticket.deadline <= now);
        if is_due && self.lanes.iter().all(|lane| lane.pipeline.oldest().is_none()) {
            self.routed_by = partitions;
            return self.shared.buffer.lock().route_again(partitions, std::mem::take(&mut self.displaced));
        }
        self.routes.refresh();
        self.timers.insert((now + GROWTH_INTERVAL, Timer::RouteAgain));
    }

    fn check_deadline(&mut self, partition: u32, now: Instant) {
        let is_late = |lane: &Lane| lane.pipeline.oldest().is_some_and(|sealed| sealed.ticket.deadline <= now);
        if is_late(&self.lanes[partition as usize]) {
            let why = format!("it was not confirmed within {}", format_duration(self.options.delivery_timeout));
            self.give_up_sendings(partition, &why);
            let lane = &mut self.lanes[partition as usize];
            if is_late(lane) {
                lane.pipeline.handle_timeout(&why);
            }
        }
        self.lanes[partition as usize].has_deadline_timer = false;
        self.advance(partition);
    }

    fn check_links(&mut self, now: Instant) {
        self.leave_deposed_owners(now);
        let waits = self.links.values().filter_map(|link| Some((link.broker.clone(), now - link.waiting_since()?)));
        let waits: Vec<_> = waits.collect();
        self.has_check_timer = !waits.is_empty();
        if self.has_check_timer {
            self.timers.insert((now + CHECK_INTERVAL, Timer::CheckLinks));
        }
        for (broker, waited) in waits {
            let is_silent =
                self.links.get(&broker.address).is_some_and(|link| now - link.answered_at >= limits::ANSWER_TIME);
            if waited >= limits::ANSWER_TIME && is_silent {
                let error = Error::outcome_unknown(no_answer(limits::ANSWER_TIME).message).within(&broker.address);
                self.end_link(&broker.address, &error);
            } else if waited >= OVERDUE {
                self.routes.refresh_around(&broker);
            }
        }
    }

    /// Gives up on overdue sendings that were meant for an earlier owner. An owner that hands over in good order
    /// answers them all in time, so none is put in doubt without need.
    fn leave_deposed_owners(&mut self, now: Instant) {
        let sendings = self.links.values().flat_map(|link| {
            link.unanswered.values().take_while(|(_, sent_at)| *sent_at + OVERDUE <= now).map(|sending| sending.0)
        });
        let deposed: BTreeSet<u32> = sendings.filter(|partition| self.has_new_owner(*partition)).collect();
        for partition in deposed {
            self.give_up_sendings(partition, "the partition's owner changed before it answered");
            self.advance(partition);
        }
    }

    fn follow_owners(&mut self) {
        self.shared.buffer.lock().prefer(self.routes.near());
        self.leave_deposed_owners(Instant::now());
        for partition in 0..self.lanes.len() as u32 {
            if self.lanes[partition as usize].paused_until.is_some() && self.has_new_owner(partition) {
                let lane = &mut self.lanes[partition as usize];
                lane.paused_until = None;
                lane.backoff.reset();
                self.advance(partition);
            }
        }
    }

    fn has_new_owner(&self, partition: u32) -> bool {
        self.lanes[partition as usize].route.as_ref().is_some_and(|route| route.epoch < self.routes.epoch(partition))
    }

    fn give_up_sendings(&mut self, partition: u32, why: &str) {
        let lane = &mut self.lanes[partition as usize];
        let tags: Vec<_> = lane.pipeline.unanswered().collect();
        tags.iter().for_each(|tag| lane.pipeline.give_up(*tag, why));
        let Some(address) = lane.route.as_ref().map(|route| &route.broker.address) else { return };
        if let Some(link) = self.links.get_mut(address).filter(|_| !tags.is_empty()) {
            for tag in &tags {
                link.unanswered.remove(tag);
            }
            // The stream of a frozen broker would hold on to the batches that are queued on it.
            if link.unanswered.is_empty() {
                self.links.remove(address);
            }
        }
    }
}
