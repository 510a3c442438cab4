//! ShareFetch: settles what it carries, and takes more messages from the partitions of its session.
//!
//! The two go on at once. The acks are applied first, so the queues usually store both in one write. A fetch waits without
//! memory and without taking anything.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::share_fetch_response::{AcquiredRecords, LeaderIdAndEpoch, NodeEndpoint, PartitionData};
use kafka_protocol::messages::{ShareFetchRequest as Request, ShareFetchResponse};
use tidelog_broker_engine::access::Use;
use tidelog_broker_engine::services::subscriptions::sharing::{Holder, Source};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Offset, Receipt, batch, limits};
use tokio::time::{Instant, sleep, timeout_at};
use uuid::Uuid;

use super::acks::{Acks, lock_ms};
use super::encoding::{Partition, Response};
use super::session::{CLOSING, Key, OPENING, Opener, Session};
use super::{Place, by_topic};
use crate::brokers::{self, with_address};
use crate::memory::Share;
use crate::refusal::{self, Refusal, Refused};
use crate::view::{NO_EPOCH, Named, View};
use crate::{Door, millis};

/// An answer stays under this whatever the client allows, or holds a single message.
const ANSWER_BYTES: usize = limits::DEFAULT_ANSWER_BYTES;

const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Once one topic has something, the others get this long to say that they have too.
const OFFER_PATIENCE: Duration = Duration::from_millis(20);

/// After offers that have come to nothing twice in a row.
const PAUSE: Duration = Duration::from_millis(2);

/// The highest of the acquire modes. Under either, a member gets no more messages than it asks for.
const RECORD_LIMIT: i8 = 1;

/// A partition's deliveries, each with its first offset.
type Deliveries = Vec<(Offset, v1::Delivery)>;

/// What a fetch has found. A partition with neither messages nor an error is left out.
#[derive(Default)]
struct Taken {
    partitions: BTreeMap<Place, Refused<Deliveries>>,
    memory: Option<Share>,
}

pub(crate) async fn fetch(door: &Door, request: Request, opener: &mut Opener) -> (Response, Share) {
    let (response, memory) = serve(door, &request, opener).await.unwrap_or_else(|Refusal { error, message }| {
        let fields = ShareFetchResponse::default().with_error_code(error.code()).with_error_message(Some(message));
        (Response { fields, ..Response::default() }, None)
    });
    let size_bytes = response.size_bytes();
    // What has been taken cannot be put back and taken again. It goes before all fetches that have yet to begin.
    match memory.and_then(|mut share| share.resize(size_bytes).then_some(share)) {
        Some(share) => (response, share),
        None => (response, door.pools.batches.take(size_bytes).await),
    }
}

async fn serve(door: &Door, request: &Request, opener: &mut Opener) -> Refused<(Response, Option<Share>)> {
    let (key, epoch) =
        (Key::of(door, request.group_id.as_ref(), request.member_id.as_ref())?, request.share_session_epoch);
    let named = || request.topics.iter().flat_map(|it| std::iter::repeat(it.topic_id).zip(&it.partitions));
    let mut acks = Acks { may_renew: request.is_renew_ack, ..Acks::default() };
    for (topic, partition) in named() {
        for batch in &partition.acknowledgement_batches {
            let stretch = (batch.first_offset, batch.last_offset, &batch.acknowledge_types[..]);
            acks.partitions.entry((topic, partition.partition_index)).or_default().push(stretch);
        }
    }
    check(request, &acks)?;
    let mut session = match epoch {
        OPENING => opener.open(door, &key).await?,
        _ => door.share_sessions.resume(&key, epoch).await?,
    };
    session.partitions.extend(named().map(|(topic, partition)| (topic, partition.partition_index)));
    for topic in &request.forgotten_topics_data {
        topic.partitions.iter().for_each(|number| _ = session.partitions.remove(&(topic.topic_id, *number)));
    }
    session.fit().inspect_err(|_| door.share_sessions.close(&key))?;

    let (session, group) = (&*session, key.group.as_str());
    let (settled, mut taken) =
        tokio::join!(biased; acks.settle(door, group, &session.holder), take(door, request, group, session));
    let view = door.view(Use::Read);
    if epoch == CLOSING {
        session.holder.give_back(|_, _| true).await;
    } else {
        // Clients send no acks to a former leader, so nobody would settle these before their locks end.
        drop(session.holder.give_back(|(topic, _), number| {
            let id = view.catalog.topic(topic).and_then(|topic| topic.partitions.get(number as usize));
            id.and_then(|id| view.catalog.partition(*id)).is_none_or(|it| view.check_leader(it).is_err())
        }));
    }
    let all = session.partitions.iter().filter(|_| epoch == OPENING);
    for place in all.chain(settled.keys()) {
        taken.partitions.entry(*place).or_insert(Ok(Vec::new()));
    }
    let mut response = respond(&view, taken.partitions, &settled);
    response.fields.acquisition_lock_timeout_ms = lock_ms(&view.catalog, group, session.partitions.iter());
    Ok((response, taken.memory))
}

fn check(request: &Request, acks: &Acks) -> Refused<()> {
    let limits = [request.max_wait_ms, request.min_bytes, request.max_bytes, request.max_records];
    let why = if request.share_session_epoch == OPENING && !acks.partitions.is_empty() {
        "a session cannot begin with acknowledgements"
    } else if request.is_renew_ack && limits != [0; 4] {
        "a fetch that renews must neither wait nor ask for messages"
    } else if !(0..=RECORD_LIMIT).contains(&request.share_acquire_mode) {
        "there is no such acquire mode"
    } else {
        return Ok(());
    };
    Err(Refusal::new(ResponseError::InvalidRequest, why))
}

/// Returns as soon as there is a message or an error.
async fn take(door: &Door, request: &Request, group: &str, session: &Session) -> Taken {
    let deadline = Instant::now() + millis(request.max_wait_ms).min(LONGEST_WAIT);
    let limits = (request.max_records.max(0) as usize, (request.max_bytes.max(0) as usize).min(ANSWER_BYTES));
    let (mut taken, mut misses) = (Taken::default(), 0);
    if request.share_session_epoch == CLOSING || limits.0 == 0 || limits.1 == 0 || session.partitions.is_empty() {
        return taken;
    }
    loop {
        let sources = taken.resolve(door, group, &session.partitions).await;
        let mut offering = Vec::from_iter(&sources);
        // Topics take turns at going first.
        offering.rotate_left(session.epoch as usize % sources.len().max(1));
        if offering.len() > 1 {
            offering = taken.offering(&session.holder, offering, Duration::ZERO).await;
        }
        if !offering.is_empty() {
            taken.memory = Some(door.pools.batches.take(ANSWER_BYTES).await);
            taken.fill(&session.holder, offering, limits).await;
        }
        let wait = deadline.saturating_duration_since(Instant::now()).min(Holder::LONGEST_WAIT);
        if !taken.partitions.is_empty() || wait.is_zero() {
            return taken;
        }
        taken.memory = None;
        if sources.is_empty() || misses > 1 {
            sleep(if sources.is_empty() { wait } else { PAUSE }).await;
        }
        let has_offer = !taken.offering(&session.holder, Vec::from_iter(&sources), wait).await.is_empty();
        if !has_offer && Instant::now() >= deadline {
            return taken;
        }
        misses = if has_offer { misses + 1 } else { 0 };
    }
}

impl Taken {
    /// The partitions that can be read here, by topic and owner. The others get their errors.
    async fn resolve(&mut self, door: &Door, group: &str, places: &BTreeSet<Place>) -> Vec<(Uuid, Source)> {
        let view = door.view_of(Use::Read, places.iter().map(|(id, number)| (Named::Id(*id), *number)).collect()).await;
        let (mut led, mut sources) = (BTreeMap::<_, BTreeSet<u32>>::new(), Vec::new());
        for &(id, number) in places {
            match view.partition(Named::Id(id), number).and_then(|it| view.check_leader(it).map(|()| it.owner)) {
                Ok(owner) => {
                    owner.into_iter().for_each(|owner| _ = led.entry((id, owner)).or_default().insert(number as u32))
                }
                Err(refusal) => drop(self.partitions.insert((id, number), Err(refusal))),
            }
        }
        for ((id, owner), numbers) in led {
            let Some(topic) = Named::Id(id).find(&view.catalog) else { continue };
            match door.services.share_groups.source(&door.caller, (group, topic), owner, numbers.clone()).await {
                Ok(source) => sources.extend(source.map(|source| (id, source))),
                Err(error) => self.fail(id, &Vec::from_iter(numbers), error),
            }
        }
        sources
    }

    /// Those of the sources that have something, in their order. After a `wait`, that is only the first to say so.
    async fn offering<'a>(
        &mut self,
        holder: &Holder,
        sources: Vec<&'a (Uuid, Source)>,
        wait: Duration,
    ) -> Vec<&'a (Uuid, Source)> {
        let (mut asked, mut found) = (FuturesUnordered::new(), BTreeMap::new());
        for (turn, source) in sources.into_iter().enumerate() {
            asked.push(async move { (turn, source, holder.has_offer(&source.1, wait).await) });
        }
        let mut deadline = Instant::now() + LONGEST_WAIT;
        while let Ok(Some((turn, source, answer))) = timeout_at(deadline, asked.next()).await {
            match answer {
                Ok(false) => continue,
                Ok(true) => drop(found.insert(turn, source)),
                Err(error) => self.fail(source.0, source.1.partitions(), error),
            }
            if !wait.is_zero() {
                break;
            }
            deadline = deadline.min(Instant::now() + OFFER_PATIENCE);
        }
        found.into_values().collect()
    }

    async fn fill(
        &mut self,
        holder: &Holder,
        sources: Vec<&(Uuid, Source)>,
        (mut messages, mut bytes): (usize, usize),
    ) {
        let mut is_empty = true;
        for (id, source) in sources {
            let answer = match holder.take(source, (messages, bytes), is_empty).await {
                Ok(answer) => answer,
                Err(error) => {
                    self.fail(*id, source.partitions(), error);
                    continue;
                }
            };
            for delivery in answer.deliveries {
                let Ok(Receipt { partition, offset, .. }) = delivery.receipt.parse() else { continue };
                messages = messages.saturating_sub(delivery.count() as usize);
                (bytes, is_empty) = (bytes.saturating_sub(prost::Message::encoded_len(&delivery)), false);
                match self.partitions.entry((*id, partition as i32)).or_insert(Ok(Vec::new())) {
                    Ok(deliveries) => deliveries.push((offset, delivery)),
                    // It has failed only while it was waited for.
                    failed => *failed = Ok(vec![(offset, delivery)]),
                }
            }
            if messages == 0 || bytes == 0 || answer.is_alone {
                return;
            }
        }
    }

    /// A subscription that has been deleted is no error: the member's next heartbeat creates another.
    fn fail(&mut self, id: Uuid, numbers: &[u32], error: Error) {
        if error.code != ErrorCode::SubscriptionNotFound {
            let refusal = Refusal::from(error);
            self.partitions.extend(numbers.iter().map(|number| ((id, *number as i32), Err(refusal.clone()))));
        }
    }
}

fn respond(
    view: &View,
    taken: BTreeMap<Place, Refused<Deliveries>>,
    settled: &BTreeMap<Place, Refused<()>>,
) -> Response {
    let (mut partitions, mut endpoints) = (Vec::new(), BTreeMap::new());
    for ((id, number), deliveries) in taken {
        let packed = deliveries.and_then(|deliveries| match deliveries.is_empty() {
            true => Ok(Partition::default()),
            false => pack(deliveries, view.partition(Named::Id(id), number).map_or(NO_EPOCH, brokers::leader_epoch)),
        });
        let Partition { fields: mut answer, records } =
            packed.map_err(Refusal::in_a_fetch).unwrap_or_else(|Refusal { error, message }| {
                let fields = PartitionData::default().with_error_code(error.code()).with_error_message(Some(message));
                Partition { fields, ..Partition::default() }
            });
        if let Some(outcome) = settled.get(&(id, number)) {
            (answer.acknowledge_error_code, answer.acknowledge_error_message) =
                (refusal::code(outcome), refusal::message(outcome));
        }
        if [answer.error_code, answer.acknowledge_error_code].contains(&ResponseError::NotLeaderOrFollower.code()) {
            answer.current_leader = LeaderIdAndEpoch::default().with_leader_id(-1).with_leader_epoch(NO_EPOCH);
            if let Some((leader, epoch)) = view.better_leader(Named::Id(id), number, NO_EPOCH) {
                let broker = kafka_protocol::messages::BrokerId::from(leader.id);
                answer.current_leader = LeaderIdAndEpoch::default().with_leader_id(broker.0).with_leader_epoch(epoch);
                endpoints.insert(leader.id, with_address!(NodeEndpoint::default().with_node_id(broker), leader));
            }
        }
        partitions.push((id, Partition { fields: answer.with_partition_index(number), records }));
    }
    let fields = ShareFetchResponse::default().with_node_endpoints(endpoints.into_values().collect());
    Response { fields, topics: by_topic(partitions).into_iter().collect() }
}

/// Clients walk through the batches and the acquired ranges side by side, so both are in order of offset.
fn pack(mut deliveries: Deliveries, leader_epoch: i32) -> Refused<Partition> {
    deliveries.sort_unstable_by_key(|(offset, _)| *offset);
    let mut acquired = Vec::<AcquiredRecords>::new();
    for (offset, delivery) in &deliveries {
        let (first, count) = (offset.0 as i64, delivery.attempt.try_into().unwrap_or(i16::MAX));
        let begun = acquired.pop_if(|range| range.last_offset + 1 == first && range.delivery_count == count);
        let range =
            begun.unwrap_or_else(|| AcquiredRecords::default().with_first_offset(first).with_delivery_count(count));
        acquired.push(range.with_last_offset(first + i64::from(delivery.count()) - 1));
    }
    // They come again when their locks end.
    let records = batch::of_deliveries(deliveries, leader_epoch).map_err(|error| Error::unavailable(error.message))?;
    Ok(Partition { fields: PartitionData::default().with_acquired_records(acquired), records })
}
