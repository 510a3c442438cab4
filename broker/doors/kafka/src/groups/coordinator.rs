//! Runs the groups that this broker coordinates, each in a task of its own for as long as it has members.
//!
//! Nothing here is needed for safety. A roster is recorded by compare-and-set, so of two brokers that both take
//! themselves for the coordinator, one loses. Whatever goes wrong, a task drops its state and starts again from the
//! catalog; the requests that it drops with that send their clients to look for the coordinator.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use tidelog_metadata::{Catalog, Roster};
use tidelog_proto::{Error, MemberId};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::classic::{Answer, Caller, Classic, Join, Joined, Phase};
use super::{assigned, consumer};
use crate::{Door, brokers};

/// The catalog may change thousands of times a second, so it is looked at no more often than this.
const REVIEW_GAP: Duration = Duration::from_millis(50);

/// After a roster could not be recorded.
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// What a group's task takes beside its members.
const TASK_BYTES: usize = 4 << 10;

pub(super) enum Ask {
    Join(Join, Answer<Joined>),
    Sync((Caller, i32), BTreeMap<MemberId, Bytes>, Answer<Bytes>),
    Heartbeat((Caller, i32), Answer<()>),
    Leave(Caller, Answer<()>),
    Phase(Answer<Phase>),
    /// A member of the consumer protocol wants in, so the metadata leader is to assign from now on.
    Convert(Answer<()>),
    /// The catalog may have another coordinator or roster.
    Review,
}

/// The way to the groups' tasks. Its queues are bounded by the connections, each of which asks one thing at a time.
#[derive(Clone)]
pub(crate) struct Coordinator(mpsc::UnboundedSender<(String, Ask)>);

pub(crate) struct Inbox(mpsc::UnboundedReceiver<(String, Ask)>);

impl Coordinator {
    pub(crate) fn new() -> (Self, Inbox) {
        let (asks, inbox) = mpsc::unbounded_channel();
        (Self(asks), Inbox(inbox))
    }

    pub(super) async fn ask<T>(&self, group: &str, ask: impl FnOnce(Answer<T>) -> Ask) -> Result<T, ResponseError> {
        let (answer, answered) = oneshot::channel();
        drop(self.0.send((group.to_owned(), ask(answer))));
        answered.await.unwrap_or(Err(ResponseError::NotCoordinator))
    }
}

impl Door {
    pub(super) fn coordinates(&self, catalog: &Catalog, group: &str) -> bool {
        brokers::coordinator(catalog, group).is_some_and(|broker| broker.node.id == self.services.node)
    }
}

/// Never returns. Dropping the future ends every group's task.
pub(crate) async fn run(door: Arc<Door>, inbox: Inbox) {
    tokio::join!(dispatch(&door, inbox), adopt(&door));
}

async fn dispatch(door: &Arc<Door>, Inbox(mut inbox): Inbox) {
    let (mut queues, mut tasks) = (BTreeMap::new(), JoinSet::new());
    loop {
        tokio::select! {
            Some((name, ask)) = inbox.recv() => {
                let queue = queues.entry(name).or_insert_with_key(|name: &String| {
                    let (queue, asks) = mpsc::unbounded_channel();
                    tasks.spawn(serve(door.clone(), name.clone(), asks));
                    queue
                });
                drop(queue.send(ask));
            }
            // A task hands its queue back, since something may have arrived as it ended.
            Some(Ok((name, asks))) = tasks.join_next() => match asks.is_empty() {
                true => drop(queues.remove(&name)),
                false => drop(tasks.spawn(serve(door.clone(), name, asks))),
            },
            else => return,
        }
    }
}

/// Has groups reviewed when their coordinator may have changed. One whose members have all died asks for nothing, and
/// still needs a task that finds that out.
async fn adopt(door: &Door) {
    let (mut catalogs, mut earlier) = (door.services.catalogs.watch(), Arc::<Catalog>::default());
    catalogs.mark_changed();
    while catalogs.changed().await.is_ok() {
        let catalog = catalogs.borrow_and_update().clone();
        let candidates =
            |catalog| brokers::all(catalog).iter().map(|it| (it.node.id, it.node.leaving)).collect::<Vec<_>>();
        if candidates(&catalog) != candidates(&earlier) {
            earlier = Arc::default();
        }
        for group in catalog.rosters_changed_since(&earlier).filter_map(|id| catalog.group(id)) {
            if door.coordinates(&catalog, &group.name)
                || catalog.roster(group.id).is_some_and(|it| it.coordinator == door.services.node)
            {
                drop(door.coordinator.0.send((group.name.clone(), Ask::Review)));
            }
        }
        earlier = catalog;
        sleep(REVIEW_GAP).await;
    }
}

type Asks = mpsc::UnboundedReceiver<Ask>;

async fn serve(door: Arc<Door>, name: String, mut asks: Asks) -> (String, Asks) {
    loop {
        let catalog = door.services.catalogs.current();
        if !door.coordinates(&catalog, &name) || assigned::is_assigned(&catalog, &name) {
            while asks.try_recv().is_ok() {}
            return (name, asks);
        }
        let roster = roster_in(&catalog, &name).cloned().unwrap_or_default();
        drop(catalog);
        match (Tenure { door: &door, name: &name, token: roster.token }).run(roster, &mut asks).await {
            Ok(Ending::Empty) => return (name, asks),
            Ok(Ending::Outdated) => {}
            Err(error) => {
                tracing::warn!(group = name, %error, "cannot record the members of a Kafka group");
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}

fn refuse<T>(answer: Answer<T>) {
    drop(answer.send(Err(ResponseError::CoordinatorNotAvailable)));
}

fn roster_in<'a>(catalog: &'a Catalog, name: &str) -> Option<&'a Roster> {
    catalog.roster(catalog.group_named(name)?.id)
}

/// One run of a group's state machine.
struct Tenure<'a> {
    door: &'a Door,
    name: &'a str,
    /// Of the roster that this run has started from or last recorded.
    token: u64,
}

enum Ending {
    Empty,
    /// The catalog has another coordinator, or another roster.
    Outdated,
}

impl Tenure<'_> {
    async fn run(mut self, roster: Roster, asks: &mut Asks) -> Result<Ending, Error> {
        // Metadata disbands a group whose recorded coordinator stays down.
        if !roster.seats.is_empty() && roster.coordinator != self.door.services.node {
            self.record(roster.clone()).await?;
        }
        let (mut group, mut memory) = (Classic::new(roster, Instant::now()), self.door.pools.groups.take(0).await);
        loop {
            // Requests come first: one that has waited for this task is no sign of a silent member.
            let ask = match (asks.try_recv(), group.poll_timeout()) {
                (Ok(ask), _) => Some(ask),
                (Err(_), None) => return Ok(Ending::Empty),
                (Err(_), Some(due)) => tokio::select! {
                    biased;
                    ask = asks.recv() => ask,
                    () = sleep_until(due) => None,
                },
            };
            if self.is_outdated() {
                return Ok(Ending::Outdated);
            }
            let now = Instant::now();
            // Twice, since the last roster is kept beside the members.
            let size_bytes = group.size_bytes();
            let mut has_room = |added_bytes: usize| memory.resize(TASK_BYTES + 2 * (size_bytes + added_bytes));
            match ask {
                Some(Ask::Join(join, answer)) if !has_room(join.seat.size_bytes()) => refuse(answer),
                Some(Ask::Sync(_, assigned, answer)) if !has_room(assigned.values().map(Bytes::len).sum()) => {
                    refuse(answer)
                }
                Some(Ask::Join(join, answer)) => group.handle_join(join, answer, now),
                Some(Ask::Sync(from, assignments, answer)) => group.handle_sync(from, assignments, answer, now),
                Some(Ask::Heartbeat(from, answer)) => group.handle_heartbeat(from, answer, now),
                Some(Ask::Leave(caller, answer)) => group.handle_leave(caller, answer, now),
                Some(Ask::Phase(answer)) => drop(answer.send(Ok(group.phase()))),
                Some(Ask::Convert(answer)) if group.phase() != Phase::Stable => {
                    _ = answer.send(Err(ResponseError::CoordinatorLoadInProgress))
                }
                Some(Ask::Convert(answer)) => {
                    let converted = assigned::convert(self.door, self.name, self.token).await;
                    _ = answer.send(converted.map_err(ResponseError::from));
                }
                Some(Ask::Review) => {}
                None => group.handle_timeout(now),
            }
            // In the other order, a partition's new holder could read its offset before the old one's last commit.
            if let Some(roster) = group.poll_roster() {
                self.record(roster).await?;
            }
            group.poll_replies().into_iter().for_each(|reply| reply());
        }
    }

    fn is_outdated(&self) -> bool {
        let catalog = self.door.services.catalogs.current();
        !self.door.coordinates(&catalog, self.name)
            || assigned::is_assigned(&catalog, self.name)
            || roster_in(&catalog, self.name).map_or(0, |roster| roster.token) != self.token
    }

    async fn record(&mut self, roster: Roster) -> Result<(), Error> {
        let Door { engine, services, .. } = self.door;
        let token = if roster.seats.is_empty() { 0 } else { engine.env.random.next_u64().max(1) };
        let (catalog, seats) = (services.catalogs.current(), roster.seats.iter());
        let consumers = seats.filter(|_| roster.protocol_type == consumer::PROTOCOL_TYPE);
        let holdings = consumers.map(|(id, seat)| (*id, consumer::partitions(&catalog, &seat.assignment))).collect();
        let roster = Roster { token, coordinator: services.node, ..roster };
        services.groups.record_roster(self.name, self.token, roster, holdings).await?;
        self.token = token;
        Ok(())
    }
}
