//! Classic members in a group whose partitions the metadata leader assigns. That lets a group change its protocol member by
//! member.
//!
//! A guest never leads. Its generation is the number of its assignment, and whenever that is not the one that it has, its
//! heartbeat is told of a rebalance. Its next join then says what it has kept, and its sync fetches the assignment.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ConsumerProtocolSubscription;
use tidelog_metadata::{Catalog, GroupMember, KafkaTerms, Seat, Terms};
use tidelog_proto::MemberId;

use super::describe::RANGE;
use super::{Visit, coordinated, find, holder, subscription};
use crate::Door;
use crate::groups::classic::{Caller, Identity, Join, Joined};
use crate::groups::{classic_id, consumer, promptly, unless_final};
use crate::refusal::{Refusal, Refused};
use crate::view::Named;

/// The assignors of stock clients, which only share partitions out. Any other, such as that of Streams, says more in an
/// assignment than the leader could.
const PLAIN_ASSIGNORS: [&str; 5] = [RANGE, "roundrobin", "sticky", "cooperative-sticky", "RoundRobinAssigner"];

/// The terms of a seat, but for their topics, and its subscription. `None` unless it can be a guest.
fn terms(
    catalog: &Catalog,
    id: MemberId,
    protocol_type: &str,
    protocol: &str,
    seat: &Seat,
) -> Option<(Terms, ConsumerProtocolSubscription)> {
    let is_plain = protocol_type == consumer::PROTOCOL_TYPE && PLAIN_ASSIGNORS.contains(&protocol);
    let subscription = consumer::subscription(seat.subscription(protocol).filter(|_| is_plain)?)?;
    let kafka = KafkaTerms {
        id: classic_id(catalog, &seat.client, id).to_string(),
        host: seat.host.clone(),
        is_classic: true,
        wants_ranges: (protocol == RANGE).then_some(true),
        topic_names: subscription.topics.iter().map(ToString::to_string).collect(),
        ..KafkaTerms::default()
    };
    let terms = Terms {
        instance: seat.instance.clone(),
        label: seat.client.clone(),
        session_timeout: seat.session_timeout,
        processing_timeout: seat.rebalance_timeout,
        kafka: Some(Arc::new(kafka)),
        ..Terms::default()
    };
    Some((terms, subscription))
}

/// Makes guests of the members of the roster with this token. They keep their partitions, and notice nothing.
pub(in crate::groups) async fn convert(door: &Door, name: &str, token: u64) -> Refused<()> {
    let catalog = door.services.catalogs.current();
    let Some((group, roster)) = catalog.group_named(name).and_then(|it| Some((it.id, catalog.roster(it.id)?))) else {
        return Ok(());
    };
    let mut converted = BTreeMap::new();
    for (id, seat) in &roster.seats {
        let unfit = || Refusal::new(ResponseError::GroupIdNotFound, "");
        let (terms, _) = terms(&catalog, *id, &roster.protocol_type, &roster.protocol, seat).ok_or_else(unfit)?;
        converted.insert(*id, Terms { topics: subscription::topics(door, &catalog, &terms).await?, ..terms });
    }
    let converted = promptly(door.services.groups.convert_roster(group, token, converted)).await;
    converted.map_err(|error| Refusal { error: ResponseError::CoordinatorLoadInProgress, ..unless_final(error) })
}

pub(in crate::groups) async fn join(door: &Door, group: &str, join: Join) -> Result<Joined, ResponseError> {
    let (id, known) = match join.identity {
        Identity::Known(id) => (id, Some(find(door, group, (id, &join.seat.instance), 0).await?)),
        Identity::New(id) | Identity::Offered(id) => coordinated(door, group).map(|_| (id, None))?,
    };
    let catalog = door.services.catalogs.current();
    let protocol = join.seat.protocols.first().map(|(name, _)| name.clone()).unwrap_or_default();
    let (mut terms, subscription) = terms(&catalog, id, &join.protocol_type, &protocol, &join.seat)
        .ok_or(ResponseError::InconsistentGroupProtocol)?;
    terms.topics = known.as_ref().map(|member| member.terms.topics.clone()).unwrap_or_default();

    let mut visit = Visit::begin(door, group, id, terms.session_timeout).await;
    let kept = subscription
        .owned_partitions
        .iter()
        .flat_map(|it| consumer::ids_of(&catalog, Named::Name(&it.topic), &it.partitions));
    visit.state.holdings.handle_report(0, kept.collect());
    let member = visit.record(known, terms).await?;
    visit.release(&member).await?;
    // Giving partitions up may have been all that it was waited for, and the leader may have assigned to it at once.
    let generation = find(door, group, (id, ""), 0).await?.assignment as i32;
    Ok(Joined { id, generation, protocol, ..Joined::default() })
}

pub(in crate::groups) async fn sync(door: &Door, group: &str, from: (Caller, i32)) -> Result<Bytes, ResponseError> {
    let member = hear(door, group, from).await?;
    Ok(consumer::assignment(&door.services.catalogs.current(), member.assigned.iter().copied()))
}

pub(in crate::groups) async fn heartbeat(door: &Door, group: &str, from: (Caller, i32)) -> Result<(), ResponseError> {
    hear(door, group, from).await?.revoked.is_empty().then_some(()).ok_or(ResponseError::RebalanceInProgress)
}

/// An administrator may name any member, and a static one by its instance alone.
pub(in crate::groups) async fn leave(
    door: &Door,
    group: &str,
    Caller { id, instance }: Caller,
) -> Result<(), ResponseError> {
    let catalog = coordinated(door, group)?;
    let id = holder(&catalog, group, &instance).filter(|_| id == MemberId(0)).unwrap_or(id);
    let member = find(door, group, (id, &instance), 0).await?;
    Ok(Visit::begin(door, group, id, member.terms.session_timeout).await.leave(&member, false).await?)
}

/// Renews a guest's session, and returns it if its generation still stands.
async fn hear(
    door: &Door,
    group: &str,
    (caller, generation): (Caller, i32),
) -> Result<Arc<GroupMember>, ResponseError> {
    let known = find(door, group, (caller.id, &caller.instance), generation).await?;
    let mut visit = Visit::begin(door, group, caller.id, known.terms.session_timeout).await;
    let member = visit.record(Some(known.clone()), known.terms.clone()).await?;
    (member.assignment as i64 == i64::from(generation)).then_some(member).ok_or(ResponseError::RebalanceInProgress)
}
