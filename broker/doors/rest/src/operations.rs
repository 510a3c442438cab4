//! The routes for the cluster and its nodes. `PUT` starts a drain or a decommission; `DELETE` undoes it.

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::IntoResponse;
use http::{Method, StatusCode};
use serde::Serialize;
use tidelog_broker_engine::access::Caller;
use tidelog_metadata::NodeRole;
use tidelog_proto::json;
use tidelog_proto::wire::v1;

use super::request::{Path, Query, read_body};
use super::{Answer, Rest, answer};

const REPLACEMENT_BYTES: usize = 4 << 10;

pub(super) async fn describe(State(rest): State<Rest>, query: Query) -> Answer {
    let [] = query.parameters([])?;
    Ok(answer(StatusCode::OK, &json::cluster(&rest.services()?.cluster.describe().await)))
}

pub(super) async fn traffic(State(rest): State<Rest>, caller: Extension<Caller>, query: Query) -> Answer {
    let [] = query.parameters([])?;
    Ok(answer(StatusCode::OK, &rest.services()?.cluster.traffic(&caller, false).await?))
}

pub(super) async fn drain(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    query: Query,
    method: Method,
) -> Answer {
    set_leaving(&rest, &caller, NodeRole::Broker, &name, query, method == Method::PUT).await
}

pub(super) async fn decommission(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    query: Query,
    method: Method,
) -> Answer {
    set_leaving(&rest, &caller, NodeRole::Bookie, &name, query, method == Method::PUT).await
}

pub(super) async fn replace_member(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(member): Path<String>,
    query: Query,
    request: Request,
) -> Answer {
    let (body, _room) = read_body(&rest.uploads, request, REPLACEMENT_BYTES).await?;
    let [] = query.parameters([])?;
    let (new_id, new_address) = json::parse_replacement(&body)?;
    rest.services()?.cluster.replace_metadata_node(&caller, &member, new_id, &new_address).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn reopen(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(topic): Path<String>,
    query: Query,
) -> Answer {
    let [accept, object] = query.parameters(["accept", "object"])?;
    let (accept, objects) = (accept.value.unwrap_or_default(), object.value.into_iter().collect());
    let reopening = rest.services()?.cluster.reopen(&caller, v1::ReopenTopicRequest { topic, accept, objects }).await?;
    Ok(answer(StatusCode::OK, &reopening))
}

async fn set_leaving(rest: &Rest, caller: &Caller, role: NodeRole, name: &str, query: Query, leaving: bool) -> Answer {
    #[derive(Serialize)]
    struct Named {
        id: String,
    }

    let [] = query.parameters([])?;
    let id = rest.services()?.cluster.set_leaving(caller, role, name, leaving).await?;
    Ok(answer(if leaving { StatusCode::ACCEPTED } else { StatusCode::OK }, &Named { id: id.to_string() }))
}
