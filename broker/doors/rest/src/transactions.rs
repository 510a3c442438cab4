//! The routes for transactions.

use axum::Extension;
use axum::extract::{Request, State};
use serde::Serialize;
use tidelog_broker_doors::trace_headers;
use tidelog_broker_engine::access::Caller;
use tidelog_broker_engine::services::publishing::compute;
use tidelog_proto::{json, limits};

use super::messages::places;
use super::request::{Call, Path, Query, read_body};
use super::{Answer, Rest, no_content, ok};

pub(super) async fn transact(State(rest): State<Rest>, caller: Extension<Caller>, body: Request) -> Answer {
    #[derive(Serialize)]
    struct Transacted<T> {
        published: Vec<T>,
    }

    caller.pace_bytes(0, false).await?;
    let inherited = trace_headers(body.headers());
    let (body, _room) = read_body(&rest.uploads, body, limits::REQUEST_BYTES).await?;
    caller.count_bytes(body.len());
    let (env, now) = (&rest.engine.env, rest.engine.env.clock.now().into());
    let mut actions = compute(env, body.len(), move || json::parse_actions(&body, now)).await?;
    actions.publish.iter_mut().for_each(|(_, submission)| submission.inherit(&inherited));
    let published = rest.services()?.transactions.transact(&caller, actions).await?;
    ok(&Transacted { published: published.iter().map(|outcomes| places(outcomes)).collect() })
}

pub(super) async fn list(Call(services, caller): Call, query: Query) -> Answer {
    let [topic] = query.parameters(["topic"])?;
    ok(&json::transactions(&services.transactions.list(&caller, &topic.value.unwrap_or_default()).await?))
}

pub(super) async fn abort(Call(services, caller): Call, Path(id): Path<String>) -> Answer {
    services.transactions.force_abort(&caller, id.parse()?).await?;
    no_content()
}
