//! The routes for tokens.

use axum::Extension;
use axum::extract::State;
use axum::response::IntoResponse;
use http::StatusCode;
use http::header::CACHE_CONTROL;
use tidelog_broker_engine::access::Caller;
use tidelog_proto::access::Token;
use tidelog_proto::json;

use super::request::{Path, Query, SmallBody};
use super::{Answer, Rest, answer};

pub(super) async fn list(State(rest): State<Rest>, caller: Extension<Caller>, query: Query) -> Answer {
    let [] = query.parameters([])?;
    let tokens: Vec<_> =
        rest.services()?.tokens.list(&caller).await?.iter().map(|token| Token::clone(token).into()).collect();
    Ok(answer(StatusCode::OK, &json::tokens(&tokens)))
}

pub(super) async fn create(State(rest): State<Rest>, caller: Extension<Caller>, SmallBody(body): SmallBody) -> Answer {
    let request = json::parse_token(&body)?;

    let created = rest.services()?.tokens.create(&caller, request).await?;
    Ok(([(CACHE_CONTROL, "no-store")], answer(StatusCode::CREATED, &json::new_token(&created))).into_response())
}

pub(super) async fn revoke(
    State(rest): State<Rest>,
    caller: Extension<Caller>,
    Path(name): Path<String>,
    query: Query,
) -> Answer {
    let [] = query.parameters([])?;
    rest.services()?.tokens.revoke(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn caller(caller: Extension<Caller>, query: Query) -> Answer {
    let [] = query.parameters([])?;
    Ok(answer(StatusCode::OK, &json::caller(caller.token().cloned().map(Into::into).as_ref())))
}
