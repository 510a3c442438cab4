//! A member of a share group, with a session at each leader. It releases, rejects, renews, hangs, leaves and vanishes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail};
use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep};

use super::RETRY_PAUSE;
use super::share::{self, FIRST, HEARTBEAT_VERSION, LAST, Sharer, VERSION, Verdict, Verdicts};
use super::wire::Wire;
use crate::queue::{QueueLoad, SUBSCRIPTION, Workers};

const HEARTBEAT_GAP: Duration = Duration::from_secs(1);

/// What a member has at one broker. It goes with any request that fails as a whole.
#[derive(Default)]
struct Session {
    epoch: i32,
    partitions: BTreeSet<u32>,
    /// By place, the number and the delivery count of each message of the last answer.
    held: BTreeMap<(u32, u64), (u64, u32)>,
    /// Those that go with the next request.
    verdicts: Verdicts,
}

pub(crate) struct ShareMember<'a> {
    load: &'a QueueLoad<'a>,
    wire: Wire<'a>,
    sharer: Sharer,
    epoch: i32,
    assigned: BTreeSet<u32>,
    /// By address.
    sessions: BTreeMap<String, Session>,
}

impl<'a> ShareMember<'a> {
    pub(crate) fn new(load: &'a QueueLoad<'a>) -> Self {
        let member = format!("member-{}", load.cluster.dice.between(0..=1 << 40));
        let sharer = Sharer { group: SUBSCRIPTION.to_owned(), member, topic_id: Default::default() };
        let (wire, (assigned, sessions)) = (Wire::new(load.cluster), Default::default());
        Self { load, wire, sharer, epoch: FIRST, assigned, sessions }
    }

    /// Works until it leaves or vanishes. Fails only if a promise is broken.
    pub(crate) async fn live(mut self) -> Result<()> {
        let dice = &self.load.cluster.dice;
        while self.load.is_calm.get() || !dice.one_in(5) {
            self.heartbeat(self.epoch).await?;
            let (leaders, next_beat) = (self.leaders().await, Instant::now() + HEARTBEAT_GAP);
            // Like a stock client, it sends nothing more to a broker that leads none of its partitions.
            self.sessions.retain(|address, _| leaders.contains_key(address));
            let mut is_well = !leaders.is_empty();
            while is_well && Instant::now() < next_beat {
                for (address, partitions) in &leaders {
                    is_well &= self.fetch_and_work(address, partitions).await?;
                }
            }
            if !is_well {
                sleep(RETRY_PAUSE).await;
            }
        }
        if dice.one_in(2) {
            for (address, mut session) in std::mem::take(&mut self.sessions) {
                session.epoch = LAST;
                self.acknowledge(&address, &mut session).await?;
            }
            self.heartbeat(LAST).await?;
        }
        Ok(())
    }

    /// It keeps its partitions while it has no coordinator.
    async fn heartbeat(&mut self, epoch: i32) -> Result<()> {
        use ResponseError::*;
        let Ok(coordinator) = self.wire.coordinator(SUBSCRIPTION).await else { return Ok(()) };
        let request = self.sharer.heartbeat(epoch, Workers::ShareGroup.topic());
        let Ok(answer) = self.wire.call(&coordinator, HEARTBEAT_VERSION, &request).await else { return Ok(()) };
        match ResponseError::try_from_code(answer.error_code) {
            None => self.epoch = answer.member_epoch,
            Some(UnknownMemberId | FencedMemberEpoch) => self.epoch = FIRST,
            Some(NotCoordinator | CoordinatorNotAvailable | CoordinatorLoadInProgress) => {}
            Some(error) => bail!("a share group's member would give up on {error}: {:?}", answer.error_message),
        }
        for topic in answer.assignment.into_iter().flat_map(|it| it.topic_partitions) {
            self.sharer.topic_id = topic.topic_id;
            self.assigned = topic.partitions.into_iter().map(|partition| partition as u32).collect();
        }
        Ok(())
    }

    /// Its partitions by the address of their leader, as far as they have one.
    async fn leaders(&mut self) -> BTreeMap<String, BTreeSet<u32>> {
        let (found, mut leaders) =
            (self.wire.leaders(Workers::ShareGroup.topic()).await, BTreeMap::<_, BTreeSet<_>>::new());
        for (partition, address) in found.into_iter().flatten().filter(|(it, _)| self.assigned.contains(&(*it as u32)))
        {
            leaders.entry(address).or_default().insert(partition as u32);
        }
        leaders
    }

    /// Tells whether the broker has served all these partitions.
    async fn fetch_and_work(&mut self, address: &str, partitions: &BTreeSet<u32>) -> Result<bool> {
        let (dice, mut session) = (&self.load.cluster.dice, self.sessions.remove(address).unwrap_or_default());
        let request = self.sharer.fetch(session.epoch, [&session.partitions, partitions], &session.verdicts);
        let request = request.with_max_wait_ms(300).with_max_bytes(1 << 20).with_max_records(dice.pick(&[1, 4, 20]));
        self.note_accepts(&session);
        let asked_at = Instant::now();
        let Ok(answer) = self.wire.call(address, VERSION, &request).await else { return Ok(false) };
        if !has_succeeded(answer.error_code)? {
            return Ok(false);
        }
        let answers = || answer.responses.iter().flat_map(|topic| &topic.partitions);
        self.note_outcomes(&mut session, answers().map(|it| (it.partition_index, it.acknowledge_error_code)))?;
        session.partitions.clone_from(partitions);
        session.held.clear();
        let mut is_served = true;
        for partition in answers() {
            is_served &= has_succeeded(partition.error_code)?;
            for share::Acquired { place, count, record } in share::acquired(partition)? {
                let number = str::from_utf8(&record.value.unwrap_or_default())?.parse()?;
                tracing::debug!(number, count, ?place, self.sharer.member, address, "a job is acquired");
                self.load.history.borrow_mut().handle_acquired(number, count, asked_at, Instant::now())?;
                session.held.insert(place, (number, count));
            }
        }
        let is_alive = session.held.is_empty() || self.work(address, &mut session).await?;
        self.sessions.extend(is_alive.then(|| (address.to_owned(), session)));
        Ok(is_served && is_alive)
    }

    /// Tells whether the session goes on.
    async fn work(&mut self, address: &str, session: &mut Session) -> Result<bool> {
        let dice = &self.load.cluster.dice;
        if !self.load.is_calm.get() && dice.one_in(12) {
            sleep(dice.millis(500..=3_000)).await;
            if dice.one_in(2) {
                session.verdicts = session.held.keys().map(|place| (*place, Verdict::Renew)).collect();
                if !self.acknowledge(address, session).await? {
                    return Ok(false);
                }
                sleep(dice.millis(0..=1_500)).await;
            }
        }
        let verdict = || match dice.between(0..=29) {
            0 => Verdict::Reject,
            1..=6 => Verdict::Release,
            _ => Verdict::Accept,
        };
        session.verdicts = session.held.keys().map(|place| (*place, verdict())).collect();
        if dice.one_in(2) { self.acknowledge(address, session).await } else { Ok(true) }
    }

    /// Tells whether the session goes on.
    async fn acknowledge(&mut self, address: &str, session: &mut Session) -> Result<bool> {
        self.note_accepts(session);
        let request = self.sharer.acknowledge(session.epoch, &session.verdicts);
        let Ok(answer) = self.wire.call(address, VERSION, &request).await else { return Ok(false) };
        if !has_succeeded(answer.error_code)? {
            return Ok(false);
        }
        let answers = answer.responses.iter().flat_map(|topic| &topic.partitions);
        self.note_outcomes(session, answers.map(|it| (it.partition_index, it.error_code))).map(|()| true)
    }

    fn note_accepts(&self, session: &Session) {
        let accepted = session.verdicts.iter().filter(|(_, verdict)| **verdict == Verdict::Accept);
        accepted.for_each(|(place, _)| self.load.history.borrow_mut().handle_acking(session.held[place].0));
    }

    /// A request has been answered, with an error code for each partition that it had verdicts for.
    fn note_outcomes(&self, session: &mut Session, codes: impl Iterator<Item = (i32, i16)>) -> Result<()> {
        let codes = BTreeMap::from_iter(codes);
        session.epoch += 1;
        for (place, verdict) in std::mem::take(&mut session.verdicts) {
            let ((number, count), code) = (session.held[&place], codes.get(&(place.0 as i32)));
            tracing::debug!(number, count, ?verdict, code, self.sharer.member, "a job is acknowledged");
            let Some(&code) = code else { bail!("the acknowledgements for partition {} have no outcome", place.0) };
            if code != ResponseError::InvalidRecordState.code() && has_succeeded(code)? && verdict != Verdict::Renew {
                self.load.history.borrow_mut().handle_confirmation(
                    number,
                    count,
                    verdict == Verdict::Accept,
                    Instant::now(),
                );
            }
        }
        Ok(())
    }
}

/// Fails on an error that a stock client does not get over.
fn has_succeeded(code: i16) -> Result<bool> {
    match ResponseError::try_from_code(code) {
        Some(error) if !error.is_retriable() => bail!("a share group's member would give up on {error}"),
        error => Ok(error.is_none()),
    }
}
