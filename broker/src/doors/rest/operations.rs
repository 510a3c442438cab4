//! The routes for the cluster and its nodes. `PUT` starts a drain or a decommission; `DELETE` undoes it.

use axum::extract::{Request, State};
use axum::response::IntoResponse;
use http::{Method, StatusCode};
use serde::Serialize;
use tidelog_metadata::NodeRole;
use tidelog_proto::json;
use tidelog_proto::wire::v1;

use super::request::{Path, Query, read_body};
use super::{Answer, Rest, answer};
use crate::admin::{self, operations, reopen};

const REPLACEMENT_BYTES: usize = 4 << 10;

pub(super) async fn describe(State(rest): State<Rest>, query: Query) -> Answer {
    let [] = query.parameters([])?;
    Ok(answer(StatusCode::OK, &json::cluster(&admin::cluster(&rest.core).await?)))
}

pub(super) async fn traffic(State(rest): State<Rest>, query: Query) -> Answer {
    let [] = query.parameters([])?;
    Ok(answer(StatusCode::OK, &json::traffic(&admin::traffic::traffic(&rest.core, false).await?)))
}

pub(super) async fn drain(State(rest): State<Rest>, Path(name): Path<String>, query: Query, method: Method) -> Answer {
    set_leaving(&rest, NodeRole::Broker, &name, query, method == Method::PUT).await
}

pub(super) async fn decommission(
    State(rest): State<Rest>,
    Path(name): Path<String>,
    query: Query,
    method: Method,
) -> Answer {
    set_leaving(&rest, NodeRole::Bookie, &name, query, method == Method::PUT).await
}

pub(super) async fn replace_member(
    State(rest): State<Rest>,
    Path(member): Path<String>,
    query: Query,
    request: Request,
) -> Answer {
    let (body, _room) = read_body(&rest.uploads, request, REPLACEMENT_BYTES).await?;
    let [] = query.parameters([])?;
    let (new_id, new_address) = json::parse_replacement(&body)?;
    operations::replace_metadata_node(&rest.core, &member, new_id, &new_address).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn reopen(State(rest): State<Rest>, Path(topic): Path<String>, query: Query) -> Answer {
    let [accept, object] = query.parameters(["accept", "object"])?;
    let (accept, objects) = (accept.value.unwrap_or_default(), object.value.into_iter().collect());
    let reopening = reopen::reopen(&rest.core, v1::ReopenTopicRequest { topic, accept, objects }).await?;
    Ok(answer(StatusCode::OK, &json::reopening(&reopening)))
}

async fn set_leaving(rest: &Rest, role: NodeRole, name: &str, query: Query, leaving: bool) -> Answer {
    #[derive(Serialize)]
    struct Named {
        id: String,
    }

    let [] = query.parameters([])?;
    let id = operations::set_leaving(&rest.core, role, name, leaving).await?;
    Ok(answer(if leaving { StatusCode::ACCEPTED } else { StatusCode::OK }, &Named { id: id.to_string() }))
}
