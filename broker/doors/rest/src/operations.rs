//! The routes for the cluster and its nodes. `PUT` starts a drain or a decommission; `DELETE` undoes it.

use axum::extract::{Request, State};
use http::{Method, StatusCode};
use tidelog_metadata::NodeRole;
use tidelog_proto::json;
use tidelog_proto::wire::v1;

use super::request::{Call, Path, Query, read_body};
use super::{Answer, Rest, answer, no_content, ok};

const REPLACEMENT_BYTES: usize = 4 << 10;

pub(super) async fn describe(State(rest): State<Rest>) -> Answer {
    ok(&json::cluster(&rest.services()?.cluster.describe().await))
}

pub(super) async fn traffic(Call(services, caller): Call) -> Answer {
    ok(&services.cluster.traffic(&caller, false).await?)
}

pub(super) async fn drain(call: Call, Path(name): Path<String>, method: Method) -> Answer {
    set_leaving(call, NodeRole::Broker, &name, method == Method::PUT).await
}

pub(super) async fn decommission(call: Call, Path(name): Path<String>, method: Method) -> Answer {
    set_leaving(call, NodeRole::Bookie, &name, method == Method::PUT).await
}

pub(super) async fn replace_member(
    State(rest): State<Rest>,
    Call(services, caller): Call,
    Path(member): Path<String>,
    request: Request,
) -> Answer {
    let (body, _room) = read_body(&rest.uploads, request, REPLACEMENT_BYTES).await?;
    let (new_id, new_address) = json::parse_replacement(&body)?;
    services.cluster.replace_metadata_node(&caller, &member, new_id, &new_address).await?;
    no_content()
}

pub(super) async fn reopen(Call(services, caller): Call, Path(topic): Path<String>, query: Query) -> Answer {
    let [accept, object] = query.parameters(["accept", "object"])?;
    let (accept, objects) = (accept.value.unwrap_or_default(), object.value.into_iter().collect());
    let reopening = services.cluster.reopen(&caller, v1::ReopenTopicRequest { topic, accept, objects }).await?;
    ok(&reopening)
}

async fn set_leaving(Call(services, caller): Call, role: NodeRole, name: &str, leaving: bool) -> Answer {
    let id = services.cluster.set_leaving(&caller, role, name, leaving).await?;
    Ok(answer(
        if leaving { StatusCode::ACCEPTED } else { StatusCode::OK },
        &serde_json::json!({ "id": id.to_string() }),
    ))
}
