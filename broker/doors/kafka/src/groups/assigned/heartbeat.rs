//! ConsumerGroupHeartbeat: the one request by which a member joins, hears of its partitions, gives them up and leaves.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest as Request, ConsumerGroupHeartbeatResponse as Response};
use tidelog_broker_engine::access::Use;
use tidelog_metadata::{GroupMember, KafkaTerms, Terms};
use tidelog_proto::MemberId;
use tidelog_proto::units::quoted;

use super::describe::{RANGE, UNIFORM};
use super::{EAGER_HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL, SESSION_TIMEOUT, Visit, coordinated, find};
use crate::groups::coordinator::Ask;
use crate::groups::{
    check_group, consumer, has_native_members, is_label, is_only_shared, member_id, promptly, rebalance_timeout,
    require, unless_final,
};
use crate::refusal::{Refusal, Refused};
use crate::view::{Named, topic_id};
use crate::{Client, Door, millis, text};

/// In the place of an epoch.
const JOINING: i32 = 0;
const LEAVING: i32 = -1;
/// From a static member, which means to come back.
const STEPPING_ASIDE: i32 = -2;

pub(crate) async fn heartbeat(door: &Door, mut request: Request, version: i16, client: &Client) -> Response {
    // Only later members pick their ids themselves.
    if version == 0 && request.member_epoch == JOINING && request.member_id.is_empty() {
        request.member_id = text(MemberId(door.engine.env.random.next_u64().max(1)));
    }
    match hear(door, &request, client).await {
        Ok(response) => response.with_member_id(Some(request.member_id)),
        Err(Refusal { error, message }) => {
            Response::default().with_error_code(error.code()).with_error_message(Some(message))
        }
    }
}

async fn hear(door: &Door, request: &Request, client: &Client) -> Refused<Response> {
    let (group, id, epoch) = (request.group_id.as_str(), member_id(&request.member_id), request.member_epoch);
    require(door, Use::Acknowledge, group)?;
    check(request)?;
    let known = match epoch {
        JOINING => make_way(door, group).await.map(|()| None)?,
        _ => Some(find(door, group, (id, request.instance_id.as_deref().unwrap_or_default()), epoch).await?),
    };
    if known.as_ref().is_some_and(|member| i64::from(epoch) > member.assignment as i64) {
        return Err(Refusal::new(ResponseError::FencedMemberEpoch, "the member has never had this epoch; join again"));
    }
    let mut visit = Visit::begin(door, group, id, SESSION_TIMEOUT).await;
    if let (Some(member), LEAVING | STEPPING_ASIDE) = (&known, epoch) {
        visit.leave(member, epoch == STEPPING_ASIDE).await?;
        return Ok(Response::default().with_member_epoch(epoch));
    }

    if let Some(owned) = &request.topic_partitions {
        let catalog = door.services.catalogs.current();
        let owned = owned.iter().flat_map(|it| consumer::ids_of(&catalog, Named::Id(it.topic_id), &it.partitions));
        visit.state.holdings.handle_report(epoch as u64, owned.collect());
    }
    let terms = terms(known.as_deref(), request, client);
    let member = visit.record(known, terms).await?;
    visit.release(&member).await?;

    let response = Response::default().with_member_epoch(member.assignment as i32);
    let is_settled = !member.assigned.is_empty() && member.revoked.is_empty();
    let interval = if is_settled { HEARTBEAT_INTERVAL } else { EAGER_HEARTBEAT_INTERVAL };
    let response = response.with_heartbeat_interval_ms(interval.as_millis() as i32);
    // A member sends all its fields after an error, and may have missed an answer then.
    let is_whole = request.rebalance_timeout_ms >= 0 && request.topic_partitions.is_some();
    if response.member_epoch == epoch && !is_whole {
        return Ok(response);
    }
    visit.state.holdings.handle_telling(&member);
    let catalog = door.services.catalogs.current();
    let topics = consumer::by_topic(&catalog, member.assigned.iter().copied()).map(|(topic, numbers)| {
        TopicPartitions::default().with_topic_id(topic_id(&catalog, topic.id)).with_partitions(numbers)
    });
    Ok(response.with_assignment(Some(Assignment::default().with_topic_partitions(topics.collect()))))
}

fn check(request: &Request) -> Refused<()> {
    let invalid = |why| Err(Refusal::new(ResponseError::InvalidRequest, why));
    if let Err(refusal) = check_group(&request.group_id) {
        return Err(Refusal { error: ResponseError::InvalidRequest, ..refusal });
    }
    let mut labels =
        [Some(&request.member_id), request.instance_id.as_ref(), request.rack_id.as_ref()].into_iter().flatten();
    let has_subscription = request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some();
    let has_nothing = request.topic_partitions.as_ref().is_some_and(Vec::is_empty);
    match request.member_epoch {
        _ if !labels.all(|label| is_label(label) && !label.trim().is_empty())
            || member_id(&request.member_id).0 == 0 =>
        {
            return invalid("a member's id, instance and rack must be short and printable, and not blank");
        }
        JOINING if request.rebalance_timeout_ms < 0 || !has_subscription || !has_nothing => {
            return invalid("a member joins with a rebalance timeout, a subscription and an empty list of partitions");
        }
        STEPPING_ASIDE if request.instance_id.is_none() => {
            return invalid("only a static member can leave for a while");
        }
        ..STEPPING_ASIDE => return invalid("there is no such epoch"),
        _ => {}
    }
    match request.server_assignor.as_deref() {
        None | Some(RANGE | UNIFORM) => Ok(()),
        Some(other) => {
            let why = format!("there is no assignor {}; there are {UNIFORM} and {RANGE}", quoted(other));
            Err(Refusal::new(ResponseError::UnsupportedAssignor, why))
        }
    }
}

/// Makes sure that a group can take a member of this protocol.
async fn make_way(door: &Door, name: &str) -> Refused<()> {
    coordinated(door, name)?;
    let catalog = promptly(door.services.catalogs.sync()).await.map_err(unless_final)?;
    if is_only_shared(&catalog, name) {
        return Err(Refusal::new(ResponseError::GroupIdNotFound, "that is a share group; name another"));
    }
    let Some(group) = catalog.group_named(name).map(|group| group.id) else { return Ok(()) };
    if catalog.roster(group).is_some() {
        return door.coordinator.ask(name, Ask::Convert).await.map_err(|error| match error {
            ResponseError::GroupIdNotFound => {
                Refusal::new(error, "the group's classic members assign in a way of their own")
            }
            _ => Refusal::new(error, "the group's classic members cannot be taken over just now; try again"),
        });
    }
    if has_native_members(&catalog, group) {
        return Err(Refusal::new(
            ResponseError::GroupIdNotFound,
            "the group has native members; stop those, or name another",
        ));
    }
    Ok(())
}

/// A request leaves out what has not changed.
fn terms(known: Option<&GroupMember>, request: &Request, client: &Client) -> Terms {
    let mut terms = known.map_or_else(Terms::default, |member| member.terms.clone());
    if known.is_none() {
        terms.instance = request.instance_id.as_deref().unwrap_or_default().to_owned();
        (terms.label, terms.session_timeout) = (client.label(), SESSION_TIMEOUT);
    }
    if request.rebalance_timeout_ms >= 0 {
        terms.processing_timeout = rebalance_timeout(millis(request.rebalance_timeout_ms));
    }
    let joining =
        || Arc::new(KafkaTerms { id: request.member_id.to_string(), host: client.host(), ..KafkaTerms::default() });
    let kafka = terms.kafka.get_or_insert_with(joining);
    if let Some(rack) = &request.rack_id {
        Arc::make_mut(kafka).rack = rack.to_string();
    }
    if let Some(assignor) = &request.server_assignor {
        Arc::make_mut(kafka).wants_ranges = Some(assignor.as_str() == RANGE);
    }
    if let Some(names) = &request.subscribed_topic_names {
        Arc::make_mut(kafka).topic_names = names.iter().map(|name| name.to_string()).collect();
    }
    if let Some(pattern) = &request.subscribed_topic_regex {
        Arc::make_mut(kafka).pattern = pattern.to_string();
    }
    terms
}
