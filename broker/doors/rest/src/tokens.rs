//! The routes for tokens.

use axum::Extension;
use axum::response::IntoResponse;
use http::StatusCode;
use http::header::CACHE_CONTROL;
use tidelog_broker_engine::access::Caller;
use tidelog_proto::access::Token;
use tidelog_proto::json;

use super::request::{Call, Path, SmallBody};
use super::{Answer, answer, no_content, ok};

pub(super) async fn list(Call(services, caller): Call) -> Answer {
    let tokens: Vec<_> = services.tokens.list(&caller).await?.iter().map(|token| Token::clone(token).into()).collect();
    ok(&json::tokens(&tokens))
}

pub(super) async fn create(Call(services, caller): Call, SmallBody(body): SmallBody) -> Answer {
    let request = json::parse_token(&body)?;

    let created = services.tokens.create(&caller, request).await?;
    Ok(([(CACHE_CONTROL, "no-store")], answer(StatusCode::CREATED, &json::new_token(&created))).into_response())
}

pub(super) async fn revoke(Call(services, caller): Call, Path(name): Path<String>) -> Answer {
    services.tokens.revoke(&caller, &name).await?;
    no_content()
}

pub(super) async fn caller(caller: Extension<Caller>) -> Answer {
    ok(&json::caller(caller.token().cloned().map(Into::into).as_ref()))
}

pub(super) async fn access_key(caller: Extension<Caller>) -> Answer {
    Ok(([(CACHE_CONTROL, "no-store")], answer(StatusCode::OK, &json::access_key(&caller.access_key()?)))
        .into_response())
}
