//! The routes that delete topics and subscriptions, and restore or erase them.

use tidelog_proto::json;
use tidelog_proto::wire::v1;

use super::request::{Call, Path, Query, SmallBody, flag};
use super::{Answer, no_content, ok};

type Names = Path<(String, String)>;

fn erases(query: Query) -> tidelog_proto::Result<bool> {
    let [erase] = query.parameters(["erase"])?;
    Ok(erase.read(flag)?.unwrap_or_default())
}

pub(super) async fn delete_topic(Call(services, caller): Call, Path(name): Path<String>, query: Query) -> Answer {
    services.deletions.delete_topic(&caller, &name, erases(query)?).await?;
    no_content()
}

pub(super) async fn delete_subscription(
    Call(services, caller): Call,
    Path((topic, name)): Names,
    query: Query,
) -> Answer {
    let request = v1::DeleteSubscriptionRequest { topic, name, erase: erases(query)? };
    services.deletions.delete_subscription(&caller, request).await?;
    no_content()
}

pub(super) async fn list(Call(services, caller): Call, query: Query) -> Answer {
    let [topic] = query.parameters(["topic"])?;
    let topic = topic.read(|name| Ok(name.to_owned()))?.unwrap_or_default();
    let v1::ListDeletedResponse { deleted, has_more } = services.deletions.list(&caller, &topic).await;
    ok(&json::deleted(&deleted, has_more))
}

pub(super) async fn restore_topic(
    Call(services, caller): Call,
    Path(name): Path<String>,
    SmallBody(body): SmallBody,
) -> Answer {
    let (id, new_name) = json::parse_restoration(&body)?;
    let topic = services.deletions.restore_topic(&caller, v1::RestoreTopicRequest { name, id, new_name }).await?;
    ok(&json::topic(&services.topics.with_ends(&topic).await))
}

pub(super) async fn erase_topic(
    Call(services, caller): Call,
    Path(name): Path<String>,
    SmallBody(body): SmallBody,
) -> Answer {
    let request = v1::EraseTopicRequest { name, id: json::parse_erasure(&body)? };
    ok(&json::deleted(&services.deletions.erase_topic(&caller, request).await?, false))
}

pub(super) async fn restore_subscription(
    Call(services, caller): Call,
    Path((topic, name)): Names,
    SmallBody(body): SmallBody,
) -> Answer {
    let (id, new_name) = json::parse_restoration(&body)?;
    let request = v1::RestoreSubscriptionRequest { topic, name, id, new_name };
    ok(&json::subscription(&services.deletions.restore_subscription(&caller, request).await?))
}

pub(super) async fn erase_subscription(
    Call(services, caller): Call,
    Path((topic, name)): Names,
    SmallBody(body): SmallBody,
) -> Answer {
    let request = v1::EraseSubscriptionRequest { topic, name, id: json::parse_erasure(&body)? };
    ok(&json::deleted(&services.deletions.erase_subscription(&caller, request).await?, false))
}
