//! Acknowledgements, whether they come by themselves as ShareAcknowledge or with a fetch.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::share_acknowledge_response::{PartitionData, ShareAcknowledgeTopicResponse};
use kafka_protocol::messages::{ShareAcknowledgeRequest as Request, ShareAcknowledgeResponse as Response};
use tidelog_broker_engine::access::Use;
use tidelog_broker_engine::services::subscriptions::sharing::{Holder, ShareGroups};
use tidelog_metadata::Catalog;
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{ErrorCode, duration_to_wire};

use super::session::{CLOSING, Key};
use super::{Place, by_topic};
use crate::Door;
use crate::configs::group::Settings;
use crate::refusal::{self, Refusal, Refused};
use crate::view::{NO_EPOCH, Named};

/// The offsets of one request. No subscription has as many in flight.
const OFFSETS: u64 = 1_000_000;

/// What an offset costs on its way to its queue.
const OFFSET_BYTES: usize = 64;

/// What a member says of a message, in the order of Kafka's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// It has found none at this offset.
    Gap,
    Accept,
    Release,
    Reject,
    Renew,
}

impl Kind {
    fn of(code: i8, may_renew: bool) -> Option<Self> {
        let kind = [Self::Gap, Self::Accept, Self::Release, Self::Reject, Self::Renew].get(code as usize).copied();
        kind.filter(|kind| may_renew || *kind != Self::Renew)
    }

    fn settlement(self) -> v1::Settlement {
        let (action, duration, reason) = match self {
            // Only offsets with a message are given out. So nobody has worked on this one, and it must not pass for done.
            Self::Gap => (Action::Reject, None, "the consumer took it for a gap"),
            Self::Accept => (Action::Ack, None, ""),
            // Unlike a worker's release, it counts as an attempt.
            Self::Release => (Action::Nack, Some(duration_to_wire(Duration::ZERO)), ""),
            Self::Reject => (Action::Reject, None, ""),
            Self::Renew => (Action::Extend, None, ""),
        };
        v1::Settlement { action: action.into(), duration, reason: reason.to_owned(), ..Default::default() }
    }
}

/// A first and a last offset, with one code for all of them or one for each.
pub(super) type Stretch<'a> = (i64, i64, &'a [i8]);

/// What one request says, by partition.
#[derive(Default)]
pub(super) struct Acks<'a> {
    pub(super) partitions: BTreeMap<Place, Vec<Stretch<'a>>>,
    pub(super) may_renew: bool,
}

impl Acks<'_> {
    /// The outcome for each partition, once all is durable. An offset that is not held fails its partition, and the others
    /// count all the same.
    pub(super) async fn settle(&self, door: &Door, group: &str, holder: &Holder) -> BTreeMap<Place, Refused<()>> {
        let named = self.partitions.keys().map(|(id, number)| (Named::Id(*id), *number));
        let view = door.view_of(Use::Acknowledge, named.collect()).await;
        let is_renewal_off = self.may_renew && !Settings::of(&view.catalog, group).allows_renewal();
        let (mut outcomes, mut total) = (BTreeMap::new(), 0);
        for (&(id, number), stretches) in &self.partitions {
            let found = view.partition(Named::Id(id), number).map_err(Refusal::in_a_fetch);
            let checked = found.and_then(|_| count(stretches, self.may_renew)).and_then(|count| {
                if is_renewal_off && stretches.iter().any(|it| it.2.contains(&(Kind::Renew as i8))) {
                    return Err(Refusal::new(ResponseError::InvalidRecordState, "the group allows no renewal"));
                }
                (count <= OFFSETS - total).then(|| total += count).ok_or_else(not_held)
            });
            outcomes.insert((id, number), checked);
        }

        let _memory = door.pools.acknowledgements.take(total as usize * OFFSET_BYTES).await;
        let mut calls = BTreeMap::<_, BTreeMap<u32, Vec<u64>>>::new();
        for (&(id, number), stretches) in self.partitions.iter().filter(|(place, _)| outcomes[*place].is_ok()) {
            for (kind, offsets) in stretches.iter().flat_map(|stretch| alike(*stretch)) {
                calls.entry((id, kind)).or_default().entry(number as u32).or_default().extend(offsets);
            }
        }
        let calls = calls.into_iter().filter_map(|((id, kind), offsets)| {
            let (topic, numbers) = (Named::Id(id).find(&view.catalog)?, Vec::from_iter(offsets.keys().copied()));
            let settling = holder.settle(&door.caller, (group, topic), kind.settlement(), offsets);
            Some(async move { (id, kind, numbers, settling.await) })
        });
        for (id, kind, numbers, settled) in join_all(Vec::from_iter(calls)).await {
            for number in numbers {
                let refusal = match &settled {
                    Ok(stale) if kind == Kind::Gap || !stale.contains(&number) => continue,
                    Err(error) if error.code != ErrorCode::SubscriptionNotFound => {
                        Refusal::from(error.clone()).in_a_fetch()
                    }
                    _ => not_held(),
                };
                outcomes.insert((id, number as i32), Err(refusal));
            }
        }
        outcomes
    }
}

fn not_held() -> Refusal {
    Refusal::new(ResponseError::InvalidRecordState, "the member does not hold all of these messages")
}

/// How many offsets one partition's stretches have, if they are valid.
fn count(stretches: &[Stretch], may_renew: bool) -> Refused<u64> {
    let (mut count, mut previous) = (0, -1);
    for &(first, last, codes) in stretches {
        let why = if first <= previous || last < first {
            "acknowledgements must be in order of offset, and must not overlap"
        } else if codes.len() != 1 && codes.len() as u64 != last.abs_diff(first) + 1 {
            "a range of offsets needs one type of acknowledgement, or one for each"
        } else if codes.iter().any(|code| Kind::of(*code, may_renew).is_none()) {
            "there is no such type of acknowledgement, or the request does not say that it renews"
        } else {
            (count, previous) = (count + last.abs_diff(first) + 1, last);
            continue;
        };
        return Err(Refusal::new(ResponseError::InvalidRequest, why));
    }
    Ok(count)
}

/// The runs of one kind in a valid stretch.
fn alike((first, last, codes): Stretch<'_>) -> impl Iterator<Item = (Kind, std::ops::Range<u64>)> {
    let mut next = first as u64;
    codes.chunk_by(i8::eq).filter_map(move |run| {
        let end = if codes.len() == 1 { last as u64 + 1 } else { next + run.len() as u64 };
        Some((Kind::of(run[0], true)?, std::mem::replace(&mut next, end)..end))
    })
}

/// An answer has one lock duration for all its topics, which is the shortest of theirs.
pub(super) fn lock_ms<'a>(catalog: &Catalog, group: &str, places: impl Iterator<Item = &'a Place>) -> i32 {
    let topics =
        by_topic(places.map(|(id, _)| (*id, ()))).into_iter().filter_map(|(id, _)| Named::Id(id).find(catalog));
    let durations =
        topics.filter_map(|topic| Some(ShareGroups::subscription(catalog, group, topic)?.settings.visibility_timeout));
    durations.min().unwrap_or_else(|| Settings::of(catalog, group).lock_duration()).as_millis() as i32
}

pub(crate) async fn acknowledge(door: &Door, request: Request) -> Response {
    serve(door, &request).await.unwrap_or_else(|Refusal { error, message }| {
        Response::default().with_error_code(error.code()).with_error_message(Some(message))
    })
}

async fn serve(door: &Door, request: &Request) -> Refused<Response> {
    let key = Key::of(door, request.group_id.as_ref(), request.member_id.as_ref())?;
    let session = door.share_sessions.resume(&key, request.share_session_epoch).await?;
    let mut acks = Acks { may_renew: request.is_renew_ack, ..Acks::default() };
    for (topic, partition) in request.topics.iter().flat_map(|it| std::iter::repeat(it.topic_id).zip(&it.partitions)) {
        let batches = partition.acknowledgement_batches.iter();
        let stretches = batches.map(|it| (it.first_offset, it.last_offset, &it.acknowledge_types[..]));
        acks.partitions.entry((topic, partition.partition_index)).or_default().extend(stretches);
    }
    let outcomes = acks.settle(door, &key.group, &session.holder).await;
    if request.share_session_epoch == CLOSING {
        session.holder.give_back(|_, _| true).await;
    }
    let lock_ms = lock_ms(&door.services.catalogs.current(), &key.group, outcomes.keys());
    let partitions = outcomes.iter().map(|(&(id, number), outcome)| {
        let mut partition =
            PartitionData::default().with_partition_index(number).with_error_code(refusal::code(outcome));
        // Any broker settles, so this error only says that the owner has not answered.
        if refusal::is(outcome, ResponseError::NotLeaderOrFollower) {
            (partition.current_leader.leader_id, partition.current_leader.leader_epoch) = (-1, NO_EPOCH);
        }
        (id, partition.with_error_message(refusal::message(outcome)))
    });
    let topics = by_topic(partitions)
        .into_iter()
        .map(|(id, partitions)| ShareAcknowledgeTopicResponse::default().with_topic_id(id).with_partitions(partitions));
    Ok(Response::default().with_acquisition_lock_timeout_ms(lock_ms).with_responses(topics.collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stretches_are_counted_without_overflow_and_only_if_they_are_valid() {
        assert_eq!(count(&[(0, 2, &[1, 0, 3]), (3, i64::MAX, &[2])], false), Ok(1 << 63));
        let bad: [&[Stretch]; 8] = [
            &[(-1, 0, &[1])],
            &[(1, 0, &[1])],
            &[(i64::MIN, i64::MAX, &[1])],
            &[(0, 1, &[1]), (1, 2, &[1])],
            &[(0, 0, &[])],
            &[(0, 2, &[1, 1])],
            &[(0, 0, &[-1])],
            &[(0, 0, &[4])],
        ];
        assert_eq!(bad.map(|it| refusal::code(&count(it, false))), [ResponseError::InvalidRequest.code(); 8]);
    }

    #[test]
    fn neighbours_of_one_kind_are_settled_together() {
        assert!(alike((5, 8, &[1, 1, 4, 1])).eq([(Kind::Accept, 5..7), (Kind::Renew, 7..8), (Kind::Accept, 8..9)]));
        assert!(alike((5, 8, &[2])).eq([(Kind::Release, 5..9)]));
    }
}
