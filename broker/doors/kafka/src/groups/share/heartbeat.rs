//! ShareGroupHeartbeat: by which a member joins, hears of its partitions and leaves. It also creates the subscriptions.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::share_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ShareGroupHeartbeatRequest as Request, ShareGroupHeartbeatResponse as Response};
use tidelog_broker_engine::access::{Use, rules};
use tidelog_proto::limits;
use tokio::time::Instant;

use super::members::{Member, Profile};
use super::{check_kind, coordinated, require, unless_overtaken};
use crate::configs::group::Settings;
use crate::groups::{check_group, is_label, promptly};
use crate::refusal::{Refusal, Refused};
use crate::view::topic_id;
use crate::{Client, Door};

/// In the place of an epoch.
const JOINING: i32 = 0;
const LEAVING: i32 = -1;

/// For a member that waits for a topic to be created.
const EAGER_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) async fn heartbeat(door: &Door, request: Request, client: &Client) -> Response {
    match hear(door, &request, client).await {
        Ok(response) => response.with_member_id(Some(request.member_id)),
        Err(Refusal { error, message }) => {
            Response::default().with_error_code(error.code()).with_error_message(Some(message))
        }
    }
}

async fn hear(door: &Door, request: &Request, client: &Client) -> Refused<Response> {
    let (group, id, sent_epoch) = (request.group_id.as_str(), request.member_id.as_str(), request.member_epoch);
    require(door, Use::Acknowledge, group)?;
    check(request)?;
    coordinated(door, group)?;
    let known = door.share_members.get(group, id);
    match &known {
        _ if sent_epoch == JOINING => {}
        None => return Err(Refusal::new(ResponseError::UnknownMemberId, "the group has no such member; join again")),
        Some(_) if sent_epoch == LEAVING => {
            door.share_members.remove(group, id);
            return Ok(Response::default().with_member_epoch(LEAVING));
        }
        Some(member) if ![member.epoch, member.sent_epoch].contains(&sent_epoch) => {
            return Err(Refusal::new(ResponseError::FencedMemberEpoch, "the member has another epoch; join again"));
        }
        Some(_) => {}
    }

    let profile = profile(known.as_ref(), request, client);
    profile.topics.iter().try_for_each(|topic| door.caller.require(rules::SETTLE.on_subscription(topic, group)))?;
    // The topics and the settings may have been made a moment ago, through another broker.
    let is_whole = request.subscribed_topic_names.is_some();
    let catalog = if is_whole { door.latest_view(Use::See).await } else { door.view(Use::See) }.catalog;
    check_kind(&catalog, group)?;
    let topics = Vec::from_iter(profile.topics.iter().filter_map(|name| catalog.topic_named(name).cloned()));
    let settings = Settings::of(&catalog, group);
    let for_new = settings.for_new_subscription(door.engine.env.clock.now().into());
    promptly(door.services.share_groups.enter(&door.caller, group, &topics, &for_new))
        .await
        .map_err(unless_overtaken)?;

    let assignment = Vec::from_iter(topics.iter().map(|topic| (topic.id, topic.settings.partitions)));
    let epoch = known.map_or(1, |known| known.epoch % i32::MAX + i32::from(known.assignment != assignment)).max(1);
    let mut interval = settings.heartbeat_interval();
    if topics.len() < profile.topics.len() {
        interval = interval.min(EAGER_INTERVAL);
    }
    let told = (is_whole || epoch != sent_epoch).then(|| {
        let topics = assignment.iter().map(|&(id, partitions)| {
            let topic = TopicPartitions::default().with_topic_id(topic_id(&catalog, id));
            topic.with_partitions((0..partitions as i32).collect())
        });
        Assignment::default().with_topic_partitions(topics.collect())
    });
    let expires_at = Instant::now() + settings.session_timeout();
    let member = Member { profile, assignment, epoch, sent_epoch, expires_at };
    door.share_members.put(&door.pools.groups, (group, id), member)?;
    let response = Response::default().with_member_epoch(epoch).with_assignment(told);
    Ok(response.with_heartbeat_interval_ms(interval.as_millis() as i32))
}

fn check(request: &Request) -> Refused<()> {
    check_group(&request.group_id).map_err(|refusal| Refusal { error: ResponseError::InvalidRequest, ..refusal })?;
    let mut labels = [Some(&request.member_id), request.rack_id.as_ref()].into_iter().flatten();
    let topics = request.subscribed_topic_names.as_deref().unwrap_or_default();
    let why = if !labels.all(|label| is_label(label) && !label.trim().is_empty()) {
        "a member's id and rack must be short and printable, and not blank".to_owned()
    } else if request.member_epoch < LEAVING {
        "there is no such epoch".to_owned()
    } else if request.member_epoch == JOINING && topics.is_empty() {
        "a member joins with some topics".to_owned()
    } else if topics.len() > limits::MEMBER_TOPICS || topics.iter().any(|name| name.len() > limits::NAME_BYTES) {
        format!("a member has at most {} topics, with names of {} bytes", limits::MEMBER_TOPICS, limits::NAME_BYTES)
    } else {
        return Ok(());
    };
    Err(Refusal::new(ResponseError::InvalidRequest, why))
}

/// A request leaves out what has not changed.
fn profile(known: Option<&Member>, request: &Request, client: &Client) -> Profile {
    let Profile { rack, topics, .. } = known.map(|member| member.profile.clone()).unwrap_or_default();
    let named = request.subscribed_topic_names.as_ref();
    Profile {
        client: client.label(),
        host: client.host(),
        rack: request.rack_id.as_ref().map(|rack| rack.to_string()).or(rack),
        topics: named.map_or(topics, |names| Arc::new(BTreeSet::from_iter(names.iter().map(|it| it.to_string())))),
    }
}
