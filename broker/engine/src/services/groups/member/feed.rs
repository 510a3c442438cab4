//! Reads a member's partitions for it, once it has polled.
//!
//! Each partition has a task that waits for messages. It may keep what it has fetched only while it has one of a few
//! slots, so memory does not grow with the number of partitions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tidelog_env::Task;
use tidelog_metadata::{Catalog, GroupMember, Offsets, Topic};
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::join_response::Event;
use tidelog_proto::{ErrorCode, FetchLimits, Offset, PartitionId, Position, Result};
use tokio::sync::{Semaphore, mpsc};

use crate::access::Caller;
use crate::partition;
use crate::routing::Router;
use crate::services::reading::{FOLLOWING, Pages, RETRY, holding, message_to_wire};

const SLOTS: usize = 8;

/// An event, with its partition and the serial of the reader that it comes from.
type Read = (PartitionId, u64, Result<Event>);

pub(super) struct Feed {
    shared: Arc<Shared>,
    read: mpsc::Receiver<Read>,
    /// `None` until the first poll.
    readers: Option<BTreeMap<PartitionId, (u64, Task)>>,
    next_serial: u64,
}

struct Shared {
    router: Router,
    caller: Caller,
    group: String,
    page: FetchLimits,
    slots: Semaphore,
    sink: mpsc::Sender<Read>,
}

impl Feed {
    pub(super) fn new(router: &Router, caller: &Caller, group: &str, page: FetchLimits) -> Self {
        let (sink, read) = mpsc::channel(1);
        let (router, caller, group) = (router.clone(), caller.clone(), group.to_owned());
        let shared = Shared { router, caller, group, page, slots: Semaphore::new(SLOTS), sink };
        Self { shared: Arc::new(shared), read, readers: None, next_serial: 0 }
    }

    pub(super) fn start(&mut self, catalog: &Catalog, member: &GroupMember, committed: &Offsets) {
        if self.readers.is_none() {
            self.readers = Some(BTreeMap::new());
            self.follow(catalog, member, committed);
        }
    }

    /// Stops reading what the member is no longer assigned, and starts on what is new at the committed offset.
    pub(super) fn follow(&mut self, catalog: &Catalog, member: &GroupMember, committed: &Offsets) {
        let Some(readers) = &mut self.readers else { return };
        readers.retain(|id, _| member.assigned.contains(id));
        for &id in &member.assigned {
            let Some(partition) = catalog.partition(id).filter(|_| !readers.contains_key(&id)) else { continue };
            let Some(topic) = catalog.topic(partition.topic).cloned() else { continue };
            self.next_serial += 1;
            let reader =
                Reader { shared: self.shared.clone(), topic, id, number: partition.number, serial: self.next_serial };
            let from = position(catalog, member, committed, id).unwrap_or(partition.start);
            readers.insert(id, (self.next_serial, tidelog_env::spawn(reader.run(from))));
        }
    }

    /// The next event of a partition that is still being read. Safe to cancel.
    pub(super) async fn next(&mut self) -> Result<(PartitionId, Event)> {
        loop {
            let (id, serial, event) = self.read.recv().await.expect("the feed holds a sender");
            if self.readers.as_ref().and_then(|readers| readers.get(&id)).is_some_and(|reader| reader.0 == serial) {
                return Ok((id, event?));
            }
        }
    }
}

/// The committed offset of a partition that a member holds. Since that was announced, only the member has raised it.
pub(super) fn position(
    catalog: &Catalog,
    member: &GroupMember,
    committed: &Offsets,
    id: PartitionId,
) -> Option<Offset> {
    catalog.committed(member.key.0, id).max(committed.get(&id).copied())
}

struct Reader {
    shared: Arc<Shared>,
    topic: Arc<Topic>,
    id: PartitionId,
    number: u32,
    serial: u64,
}

impl Reader {
    async fn run(self, from: Offset) {
        let Err(error) = self.read(from).await;
        self.tell(Err(error.within(format!("partition {} of topic {:?}", self.number, self.topic.name)))).await;
    }

    async fn read(&self, mut next: Offset) -> Result<std::convert::Infallible> {
        let Shared { router, caller, group, page, slots, .. } = &*self.shared;
        let route = router.route_to(&self.topic, self.number).await?.for_group(group.clone());
        let (mut backoff, mut slot) = (RETRY, None);
        loop {
            let wait = if slot.is_some() { Duration::ZERO } else { FOLLOWING.wait };
            let limits = FetchLimits { wait, ..FOLLOWING };
            let fetched = holding::fetch(router, &caller.memory, &route, Position::Offset(next), limits).await;
            let held = slot.take();
            match fetched {
                Ok((fetched, _)) if fetched.next_offset() == next => {}
                Ok(fetched) => {
                    let Some(_slot) = held.or_else(|| slots.try_acquire().ok()) else {
                        drop(fetched);
                        slot = slots.acquire().await.ok();
                        continue;
                    };
                    let mut pages = Pages::new(self.number, fetched);
                    while pages.exhausted_at() != Some(next) {
                        caller.pace_bytes(0, true).await?;
                        let taken = pages.take(router.env(), *page, message_to_wire).await?;
                        next = taken.next_offset;
                        let polled = v1::Polled { messages: taken.messages, next_offset: Some(self.at(next)) };
                        self.tell(Ok(Event::Messages(polled))).await;
                    }
                }
                Err(error) if error.code == ErrorCode::MessagesMissed => {
                    let missed = error.offsets.unwrap_or(next..next);
                    let (reader, spans) = (partition::Reader::of_group(group), [(self.number, missed.clone())]);
                    let Some(count) = router.count_messages(&self.topic, reader, &spans).await[0] else {
                        backoff.pause(router.env()).await;
                        continue;
                    };
                    self.tell(Ok(Event::Missed(v1::Missed { from: Some(self.at(next)), count }))).await;
                    next = missed.end;
                    self.tell(Ok(Event::Messages(v1::Polled {
                        messages: Vec::new(),
                        next_offset: Some(self.at(next)),
                    })))
                    .await;
                }
                Err(error) if error.code.is_transient() => backoff.pause(router.env()).await,
                Err(error) => return Err(error),
            }
        }
    }

    fn at(&self, offset: Offset) -> v1::PartitionOffset {
        v1::PartitionOffset { topic: self.topic.name.clone(), partition: self.number, offset: offset.0 }
    }

    async fn tell(&self, event: Result<Event>) {
        drop(self.shared.sink.send((self.id, self.serial, event)).await);
    }
}
