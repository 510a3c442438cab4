//! Finds the queues that have something for a taker, once they know what has been published so far.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tidelog_proto::SubscriptionId;
use tokio::time::{Instant, timeout_at};

use crate::queue::agenda::Slot;
use crate::queue::host::Host;
use crate::queue::live::Live;
use crate::queue::machine::{Outlook, Queue, Taker};
use crate::queue::{Hub, Queues};
use crate::timing;

/// How long a call waits for reading that could only bring more than there is.
const FILL_PATIENCE: Duration = Duration::from_millis(20);

/// A take considers this many more queues than it wants messages, since an offer may come to nothing.
const SPARE_QUEUES: usize = 4;

/// The partitions that one take considers.
pub(super) struct Shortlist {
    /// In the order of their turns.
    pub(super) hosts: Vec<Arc<Host>>,
    /// The highest priority that may be ready in those that are left out.
    pub(super) left_out: Option<u8>,
    /// Whether a partition that the take does not name may have something.
    pub(super) has_others: bool,
}

impl Queues {
    /// The head of the agenda's line, and the queues whose place in it is not known. With any `partitions`, only of those.
    pub(super) fn shortlist(&self, hub: &Hub, id: SubscriptionId, taker: &Taker, partitions: &[u32]) -> Shortlist {
        let has_others = Cell::new(false);
        let host_of = |slot: Slot| {
            let host = self.host_now(slot.0).filter(|host| host.slot == slot);
            if host.is_none() {
                hub.agenda.lock().handle_gone(slot);
            }
            let is_named = |host: &Arc<Host>| partitions.is_empty() || partitions.binary_search(&host.place.1).is_ok();
            has_others.set(has_others.get() || host.as_ref().is_some_and(|host| !is_named(host)));
            host.filter(is_named)
        };
        let due = hub.agenda.lock().due(self.router.now());
        // A look makes a queue tell how it stands.
        let is_unplaced = |host: &Arc<Host>| {
            let outlook = host.queue_now(id).and_then(|live| live.look(|queue, _| queue.outlook(u64::MAX)).ok());
            outlook.is_none_or(|outlook| outlook == Outlook::MayOvertake)
        };
        let unplaced: Vec<_> = due.into_iter().filter_map(host_of).filter(is_unplaced).collect();

        let (mut hosts, mut listed) = (Vec::new(), BTreeSet::new());
        let mut add = |host: Arc<Host>| {
            let is_new = listed.insert(host.partition.tenure().0);
            hosts.extend(is_new.then_some(host));
            is_new
        };
        let (mut after, mut wanted) = (None, taker.most + SPARE_QUEUES);
        let left_out = loop {
            let next = hub.agenda.lock().next_in_line(after);
            let Some((rank, slot)) = next.filter(|_| wanted > 0) else { break next.map(|(rank, _)| rank.0.0) };
            after = Some(rank);
            let Some(host) = host_of(slot) else { continue };
            let offer = host.queue_now(id).and_then(|live| live.look(|queue, _| queue.offer(taker.worker)).ok()?);
            // An offer that is below its place in the line may be beaten by one further back.
            wanted -= usize::from(add(host) && offer >= Some(rank.0.0));
        };
        unplaced.into_iter().for_each(|host| _ = add(host));
        // So takes that are under way at once start in different queues.
        if let Some(first) = hosts.first().filter(|_| taker.most > 0) {
            hub.agenda.lock().handle_served(first.slot);
        }
        Shortlist { hosts, left_out, has_others: has_others.get() }
    }
}

/// The queues among `hosts` that have something for the taker, with their offers.
pub(super) async fn offering(hosts: Vec<Arc<Host>>, id: SubscriptionId, taker: &Taker) -> Vec<(Arc<Live>, u8)> {
    let (started, mut queues, mut loading) = (Instant::now(), Vec::new(), Vec::new());
    for host in hosts {
        match host.queue_now(id) {
            Some(live) => queues.push(live),
            None => loading.push(host),
        }
    }
    // A partition that is slow to come back holds the others up only if they have nothing.
    let offers_of = |queues: &[Arc<Live>]| {
        let offer = |live: &Arc<Live>| Some((live.clone(), live.look(|queue, _| queue.offer(taker.worker)).ok()??));
        queues.iter().filter_map(offer).collect::<Vec<_>>()
    };
    let patience = |offers: &[_]| if offers.is_empty() { timing::QUEUE_PATIENCE } else { FILL_PATIENCE };
    if !loading.is_empty() {
        let deadline = started + patience(&offers_of(&queues));
        let loaded = join_all(loading.iter().map(|host| timeout_at(deadline, host.queue(id)))).await;
        queues.extend(loaded.into_iter().flatten().flatten());
    }

    let outlook = |live: &Arc<Live>| live.look(|queue, _| (queue.taken_in(), queue.outlook(queue.taken_in()))).ok();
    let unclear = queues.iter().filter_map(|live| Some((live, outlook(live).filter(|it| it.1 != Outlook::Clear)?.0)));
    let unclear: Vec<_> = unclear.collect();
    if unclear.is_empty() {
        return offers_of(&queues);
    }
    let has_offers = !offers_of(&queues).is_empty();
    let informed = unclear.into_iter().map(async |(live, end)| {
        let is_usable = |queue: &mut Queue| match queue.outlook(end) {
            Outlook::Clear => true,
            Outlook::MayAdd => has_offers || queue.offer(taker.worker).is_some(),
            Outlook::MayOvertake => false,
        };
        live.until(started + timing::QUEUE_PATIENCE, is_usable).await.ok()?;
        let is_enough =
            |queue: &mut Queue| queue.outlook(end) == Outlook::Clear || queue.choose(taker).len() >= taker.most;
        live.until(started + FILL_PATIENCE, is_enough).await.ok()?;
        live.look(|queue, _| queue.outlook(end) == Outlook::MayOvertake).ok()?.then(|| live.clone())
    });
    let undecided: Vec<_> = join_all(informed.collect::<Vec<_>>()).await.into_iter().flatten().collect();
    queues.retain(|live| undecided.iter().all(|other| !Arc::ptr_eq(live, other)));
    offers_of(&queues)
}
