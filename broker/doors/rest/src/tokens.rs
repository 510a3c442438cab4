//! The routes for tokens.

use axum::Extension;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::CACHE_CONTROL;
use tidelog_broker_engine::access::Caller;
use tidelog_proto::access::Token;
use tidelog_proto::json;
use tidelog_proto::wire::v1;

use super::request::{Call, Path, SmallBody};
use super::{Answer, answer, no_content, ok};

pub(super) async fn list(Call(services, caller): Call) -> Answer {
    let tokens: Vec<_> = services.tokens.list(&caller).await?.iter().map(|token| Token::clone(token).into()).collect();
    ok(&json::tokens(&tokens))
}

pub(super) async fn create(Call(services, caller): Call, SmallBody(body): SmallBody) -> Answer {
    let created = services.tokens.create(&caller, json::parse_token(&body)?).await?;
    Ok(secretly(StatusCode::CREATED, &json::new_token(created.token.as_ref(), &created.secret)))
}

pub(super) async fn rotate(
    Call(services, caller): Call,
    Path(name): Path<String>,
    SmallBody(body): SmallBody,
) -> Answer {
    let rotated =
        services.tokens.rotate(&caller, v1::RotateTokenRequest { name, ..json::parse_rotation(&body)? }).await?;
    Ok(secretly(StatusCode::OK, &json::new_token(rotated.token.as_ref(), &rotated.secret)))
}

pub(super) async fn revoke(Call(services, caller): Call, Path(name): Path<String>) -> Answer {
    services.tokens.revoke(&caller, &name).await?;
    no_content()
}

pub(super) async fn caller(caller: Extension<Caller>) -> Answer {
    ok(&json::caller(caller.token().cloned().map(Into::into).as_ref()))
}

pub(super) async fn access_key(caller: Extension<Caller>) -> Answer {
    Ok(secretly(StatusCode::OK, &json::access_key(&caller.access_key()?)))
}

fn secretly(status: StatusCode, body: &impl serde::Serialize) -> Response {
    ([(CACHE_CONTROL, "no-store")], answer(status, body)).into_response()
}
