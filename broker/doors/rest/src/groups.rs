//! The routes for groups and their offsets.

use serde_json::json;
use tidelog_proto::json;
use tidelog_proto::wire::v1;

use super::request::{Call, Path, Query, SmallBody, partition_number};
use super::{Answer, no_content, ok};

/// Topic, partition and group.
type OffsetPath = Path<(String, String, String)>;

pub(super) async fn list(Call(services, caller): Call, query: Query) -> Answer {
    let (after, most) = query.page()?;
    let (groups, _) = services.groups.list(&caller, after, most).await;
    ok(&json::groups(&groups))
}

pub(super) async fn describe(Call(services, caller): Call, Path(name): Path<String>, query: Query) -> Answer {
    let [topic] = query.parameters(["topic"])?;
    let group = services.groups.describe(&caller, &name, &topic.value.unwrap_or_default()).await?;
    ok(&json::group(&group))
}

pub(super) async fn delete(Call(services, caller): Call, Path(name): Path<String>) -> Answer {
    services.groups.delete(&caller, &name).await?;
    no_content()
}

pub(super) async fn seek(Call(services, caller): Call, Path(name): Path<String>, SmallBody(body): SmallBody) -> Answer {
    let request = json::parse_group_seek(name, &body)?;
    ok(&json::moves(&services.groups.seek(&caller, request).await?))
}

pub(super) async fn redrive(
    Call(services, caller): Call,
    Path(group): Path<String>,
    SmallBody(body): SmallBody,
) -> Answer {
    let until = json::parse_group_redrive(&body)?;
    let redriven = services.groups.redrive_all(&caller, &group, until).await?;
    ok(&json!({ "redriven": redriven }))
}

pub(super) async fn offset(Call(services, caller): Call, Path((topic, partition, group)): OffsetPath) -> Answer {
    let found = services.groups.offset(&caller, &group, &topic, partition_number(&partition)?).await?;
    ok(&json::group_partition(&found))
}

pub(super) async fn commit(
    Call(services, caller): Call,
    Path((topic, partition, group)): OffsetPath,
    SmallBody(body): SmallBody,
) -> Answer {
    let offset = json::parse_commit(&body)?;
    let partition = partition_number(&partition)?;
    services.groups.commit(&caller, &group, &[v1::PartitionOffset { topic, partition, offset }]).await?;
    no_content()
}
