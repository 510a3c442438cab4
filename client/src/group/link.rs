//! Keeps a member's stream: heartbeats, commits and assignments, through whichever broker answers.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::join_request::Request;
use tidelog_proto::wire::v1::join_response::Event;
use tidelog_proto::{Error, ErrorCode, Offset, Result, duration_to_wire};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Shared;
use super::standing::{Place, Standing};
use crate::brokers::{Broker, Brokers, CALL_TIME, RETRIES, after, no_answer};

const HEARTBEATS_PER_SESSION: u32 = 10;
const LONGEST_HEARTBEAT_GAP: Duration = Duration::from_secs(1);

/// A broker gets a third of the session timeout to answer, within these bounds. Then another is tried.
const ANSWER_TIME: (Duration, Duration) = (Duration::from_millis(400), Duration::from_secs(3));

/// Runs until the member has left or failed. `known` is the application's view of the brokers.
pub(super) async fn run(shared: Arc<Shared>, brokers: Arc<Brokers>, known: Arc<Brokers>) {
    let (mut backoff, mut give_up_at) = (RETRIES, after(shared.options.retry_timeout));
    let ending = loop {
        let may_go_on = |standing: &mut Standing| match standing.is_leaving() {
            true => Some(standing.member_id() != 0),
            false => (!standing.is_stalled()).then_some(true),
        };
        if !shared.when(may_go_on).await {
            break Ok(());
        }
        brokers.learn_from(&known);
        let mut stream = Stream::new(&shared);
        let ended = stream.open_and_keep(&brokers).await;
        if stream.told > 0 {
            (backoff, give_up_at) = (RETRIES, after(shared.options.retry_timeout));
        }
        match ended {
            Ok(()) if stream.is_stalled => shared.update(Standing::handle_stalled),
            Ok(()) => break Ok(()),
            Err(error) if error.code == ErrorCode::MemberLost => {
                tracing::warn!(group = shared.group, "the member has lost its partitions, and joins again");
                shared.update(Standing::handle_lost);
            }
            Err(error) if error.code.is_transient() && Instant::now() < give_up_at => {
                shared.update(|standing| standing.handle_failure(error));
                backoff.pause(&brokers.env).await;
            }
            Err(error) => break Err(error),
        }
    };
    shared.update(|standing| standing.handle_ended(ending));
}

/// What is known about one stream.
struct Stream<'a> {
    shared: &'a Shared,
    /// It needs no bound: a stream whose heartbeats are not answered is dropped.
    requests: mpsc::UnboundedSender<v1::JoinRequest>,
    answer_time: Duration,
    told: u64,
    accepted: u64,
    /// The number and time of each unanswered heartbeat.
    heartbeats: VecDeque<(u64, Instant)>,
    next_heartbeat: (u64, Instant),
    next_commit: Instant,
    /// When the broker last said that it was in touch with metadata.
    in_touch_at: Instant,
    /// When `leave` was sent.
    left_at: Option<Instant>,
    is_stalled: bool,
}

impl<'a> Stream<'a> {
    fn new(shared: &'a Shared) -> Self {
        let now = Instant::now();
        Self {
            shared,
            requests: mpsc::unbounded_channel().0,
            answer_time: (shared.options.session_timeout / 3).clamp(ANSWER_TIME.0, ANSWER_TIME.1),
            told: 0,
            accepted: 0,
            heartbeats: VecDeque::new(),
            next_heartbeat: (1, now),
            next_commit: now,
            in_touch_at: now,
            left_at: None,
            is_stalled: false,
        }
    }

    /// Ends well only once the member has left.
    async fn open_and_keep(&mut self, brokers: &Brokers) -> Result<()> {
        let broker = timeout(CALL_TIME, brokers.reach()).await.map_err(|_| no_answer(CALL_TIME))??;
        let mut events = self.open(&broker).await?;
        loop {
            let next_step = match self.step(Instant::now()) {
                Ok(Some(next_step)) => next_step,
                Ok(None) => return Ok(()),
                Err(error) => {
                    broker.mark_unreachable();
                    return Err(error.within(&broker.address));
                }
            };
            tokio::select! {
                biased;
                event = events.message() => match event.map_err(|status| Error::from_read(&status))? {
                    Some(v1::JoinResponse { event }) => event.into_iter().for_each(|event| self.handle(event)),
                    None if self.left_at.is_some() => return Ok(()),
                    None => return Err(Error::unavailable("the broker ended the stream").within(&broker.address)),
                },
                () = self.shared.to_send.notified() => {}
                () = sleep_until(next_step) => {}
            }
        }
    }

    async fn open(&mut self, broker: &Broker) -> Result<tonic::Streaming<v1::JoinResponse>> {
        let Shared { group, topics, options, standing, .. } = self.shared;
        let member_id = standing.lock().member_id();
        let (requests, queued) = mpsc::unbounded_channel();
        self.requests = requests;
        self.send(Request::Hello(v1::Hello {
            group: group.clone(),
            topics: topics.iter().map(ToString::to_string).collect(),
            from: Some(options.from.into()),
            instance: options.instance.clone(),
            label: options.label.clone(),
            session_timeout: Some(duration_to_wire(options.session_timeout)),
            processing_timeout: Some(duration_to_wire(options.processing_timeout)),
            member_id,
            max_messages: 0,
        }));
        let patience = if member_id == 0 { CALL_TIME } else { self.answer_time };
        let Ok(opened) = timeout(patience, broker.groups().join(UnboundedReceiverStream::new(queued))).await else {
            broker.mark_unreachable();
            return Err(no_answer(patience).within(&broker.address));
        };
        self.in_touch_at = Instant::now();
        self.shared.update(|standing| {
            standing.handle_unconfirmed();
            standing.hurry();
        });
        broker.answered(opened, Error::from_read)
    }

    /// Sends what is due, and returns when more will be. `None` ends a member that keeps its partitions.
    fn step(&mut self, now: Instant) -> Result<Option<Instant>> {
        let options = &self.shared.options;
        if let Some(left_at) = self.left_at {
            let give_up_at = left_at + CALL_TIME;
            return if now < give_up_at { Ok(Some(give_up_at)) } else { Err(no_answer(CALL_TIME)) };
        }
        if self.heartbeats.front().is_some_and(|(_, sent_at)| now >= *sent_at + self.answer_time) {
            return Err(no_answer(self.answer_time));
        }
        if self.heartbeats.is_empty() && now >= self.in_touch_at + self.answer_time + LONGEST_HEARTBEAT_GAP {
            return Err(Error::unavailable("the broker is out of touch with the metadata service"));
        }
        if let (number, due) = self.next_heartbeat
            && now >= due
        {
            self.send(Request::Heartbeat(v1::Heartbeat { number, cut_off: false }));
            self.heartbeats.push_back((number, now));
            let gap = LONGEST_HEARTBEAT_GAP.min(options.session_timeout / HEARTBEATS_PER_SESSION);
            self.next_heartbeat = (number + 1, now + gap);
        }

        let mut standing = self.shared.standing.lock();
        let is_overdue = standing.busy_since().is_some_and(|since| now >= since + options.processing_timeout);
        self.is_stalled = !standing.is_leaving() && (is_overdue || standing.is_in_doubt());
        let are_due = now >= self.next_commit || self.is_stalled;
        if are_due {
            self.next_commit = now + options.commit_interval;
        }
        let offsets: Vec<_> = standing.poll_commits(are_due).into_iter().map(|commit| self.name(commit)).collect();
        offsets.chunks(1_000).for_each(|offsets| self.send(Request::Commit(v1::Commit { offsets: offsets.to_vec() })));
        let assignment = standing.poll_acceptable(self.told);
        if assignment > std::mem::replace(&mut self.accepted, assignment) {
            self.send(Request::Accept(v1::Accept { assignment }));
        }
        if self.is_stalled || (standing.is_leaving() && options.instance.is_empty()) {
            self.send(Request::Leave(v1::Leave {}));
            self.left_at = Some(now);
        } else if standing.is_leaving() && !standing.has_unconfirmed() {
            return Ok(None);
        }
        let is_idle = standing.to_read().next().is_none();
        Ok(Some(if is_idle { self.next_heartbeat.1 } else { self.next_heartbeat.1.min(self.next_commit) }))
    }

    fn handle(&mut self, event: Event) {
        let (shared, placed) = (self.shared, |offsets| self.placed(offsets));
        match event {
            Event::Assignment(v1::Assignment { member_id, number, partitions, .. }) => {
                let listed = placed(partitions);
                shared.update(|standing| standing.handle_assignment(member_id, number, &listed));
                self.told = number;
            }
            Event::Heartbeat(v1::Heartbeat { number, cut_off }) => {
                while let Some((_, sent_at)) = self.heartbeats.pop_front_if(|(sent, _)| *sent <= number) {
                    shared.update(|standing| standing.handle_heard(sent_at + shared.options.session_timeout));
                }
                if !cut_off {
                    self.in_touch_at = Instant::now();
                }
            }
            Event::Committed(v1::Committed { error: Some(_), .. }) => {
                // A broker that lags may not know yet what the member holds. If it is right, the stream fails next.
                shared.standing.lock().handle_unconfirmed();
            }
            Event::Committed(v1::Committed { offsets, .. }) => {
                let committed = placed(offsets);
                shared.update(|standing| {
                    committed.into_iter().for_each(|(place, at)| standing.handle_committed(place, at))
                });
            }
            Event::Messages(_) | Event::Missed(_) => {}
        }
    }

    fn name(&self, ((topic, partition), offset): (Place, Offset)) -> v1::PartitionOffset {
        v1::PartitionOffset { topic: self.shared.topics[topic].to_string(), partition, offset: offset.0 }
    }

    fn placed(&self, offsets: Vec<v1::PartitionOffset>) -> BTreeMap<Place, Offset> {
        let place = |named: v1::PartitionOffset| {
            let topic = self.shared.topics.binary_search_by(|topic| (**topic).cmp(&named.topic)).ok()?;
            Some(((topic, named.partition), Offset(named.offset)))
        };
        offsets.into_iter().filter_map(place).collect()
    }

    fn send(&self, request: Request) {
        // If the stream has ended, its answers say why.
        drop(self.requests.send(v1::JoinRequest { request: Some(request) }));
    }
}
