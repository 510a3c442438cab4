//! Reads the parts of a REST request strictly, and its body in bounded memory. The content type is never looked at.

use std::convert::Infallible;
use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::extract::{self, FromRequest, FromRequestParts, Request};
use bytes::Bytes;
use http::request::Parts;
use serde::de::DeserializeOwned;
use tidelog_broker_doors::{Room, Uploads};
use tidelog_broker_engine::access::Caller;
use tidelog_broker_engine::services::Services;
use tidelog_proto::units::quoted;
use tidelog_proto::{Error, Result, json};

use super::{Failure, Rest};

const SMALL_BODY_BYTES: usize = 1 << 20;

/// The services, and who calls them.
pub(super) struct Call(pub(super) Arc<Services>, pub(super) Caller);

impl FromRequestParts<Rest> for Call {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, rest: &Rest) -> Result<Self, Failure> {
        Ok(Self(rest.services()?.clone(), parts.extensions.get().cloned().expect("every request passes the gate")))
    }
}

/// The variable parts of the path.
pub(super) struct Path<T>(pub(super) T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        match extract::Path::from_request_parts(parts, state).await {
            Ok(extract::Path(variables)) => Ok(Self(variables)),
            Err(_) => Err(Error::invalid(format!("the path {} is not UTF-8 text", quoted(parts.uri.path()))).into()),
        }
    }
}

/// The query's names and values.
pub(super) struct Query(Vec<(String, String)>);

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        let pairs = extract::Query::try_from_uri(&parts.uri).map_err(|error| Error::invalid(error.body_text()))?;
        Ok(Self(pairs.0))
    }
}

impl Query {
    /// The parameters of a route that takes only these, in the order of `names`.
    pub(super) fn parameters<const N: usize>(self, names: [&'static str; N]) -> Result<[Parameter; N]> {
        let mut parameters = names.map(|name| Parameter { name, value: None });
        for (name, value) in self.0 {
            let known = parameters.iter_mut().find(|parameter| parameter.name == name);
            let parameter = known.ok_or_else(|| json::unknown_name("query parameter", &name, &names))?;
            if parameter.value.replace(value).is_some() {
                return Err(Error::invalid(format!("the query parameter `{name}` appears twice")));
            }
        }
        Ok(parameters)
    }

    /// The name after which a listing starts, and the most that it holds. Without parameters that is all of it.
    pub(super) fn page(self) -> Result<(String, usize)> {
        let [after, max] = self.parameters(["after", "max"])?;
        Ok((after.value.unwrap_or_default(), max.read(number)?.map_or(usize::MAX, NonZeroUsize::get)))
    }
}

/// A parameter that a query may have.
pub(super) struct Parameter {
    name: &'static str,
    pub(super) value: Option<String>,
}

impl Parameter {
    /// Its value, if it is there. An error names the parameter.
    pub(super) fn read<T>(self, read: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        self.value.as_deref().map(read).transpose().map_err(|error| error.within(format_args!("`{}`", self.name)))
    }
}

/// Reads a count or an index.
pub(super) fn number<T: std::str::FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| Error::invalid(format!("{} is not a whole number in range", quoted(text))))
}

/// Reads the partition in a path.
pub(super) fn partition_number(text: &str) -> Result<u32> {
    number(text).map_err(|error| error.within("the partition"))
}

/// Reads `true` or `false`.
pub(super) fn flag(text: &str) -> Result<bool> {
    text.parse().map_err(|_| Error::invalid(format!("{} is neither true nor false", quoted(text))))
}

/// The body of a request that carries no messages.
pub(super) struct SmallBody(pub(super) Bytes);

impl FromRequest<Rest> for SmallBody {
    type Rejection = Failure;

    async fn from_request(request: Request, rest: &Rest) -> Result<Self, Failure> {
        Ok(Self(read_body(&rest.uploads, request, SMALL_BODY_BYTES).await?.0))
    }
}

/// A call to one subscription that has a body.
pub(super) struct Posted {
    pub(super) services: Arc<Services>,
    pub(super) caller: Caller,
    pub(super) topic: String,
    pub(super) subscription: String,
    pub(super) body: Bytes,
}

impl FromRequest<Rest> for Posted {
    type Rejection = axum::response::Response;

    async fn from_request(request: Request, rest: &Rest) -> Result<Self, Self::Rejection> {
        let (Call(services, caller), Path((topic, subscription)), SmallBody(body)) =
            <(Call, Path<_>, SmallBody)>::from_request(request, rest).await?;
        Ok(Self { services, caller, topic, subscription, body })
    }
}

/// The request, unless its body is more than blank or an empty object.
pub(super) async fn without_fields(uploads: &Uploads, request: Request) -> Result<Request> {
    let (head, body) = request.into_parts();
    json::parse_nothing(&read_body(uploads, Request::from_parts(head.clone(), body), SMALL_BODY_BYTES).await?.0)?;
    Ok(Request::from_parts(head, Default::default()))
}

/// The whole body if it is within `limit_bytes`, and the room that it takes.
pub(super) async fn read_body(uploads: &Uploads, request: Request, limit_bytes: usize) -> Result<(Bytes, Room)> {
    let (head, body) = request.into_parts();
    let caller = head.extensions.get::<Caller>().expect("every request passes the gate");
    let revoked = async {
        let Err(error) = caller.until_revoked(std::future::pending::<Infallible>()).await;
        error
    };
    tidelog_broker_doors::read_body(uploads, (&head.headers, body), limit_bytes, revoked).await
}
