//! The calls to a schema registry, by the REST API that Confluent's has made common.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use reqwest::StatusCode;
use serde::Deserialize;
use url::Url;

use crate::frame::SchemaId;
use crate::{Result, reason};

const PATIENCE: Duration = Duration::from_secs(3);

/// Of a schema and all that it refers to.
const SOURCE_BYTES: usize = 4 << 20;
const REFERENCES: usize = 100;

/// Where a registry is.
#[derive(Clone, Debug, derive_more::Display)]
pub struct Address(Url);

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = |url: &Url| matches!(url.scheme(), "http" | "https") && url.query().is_none();
        let url = Url::parse(text).ok().filter(is_plain).ok_or("expected a URL with http:// or https://")?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(
                "anyone on the machine can read a command line; put the password into --schema-registry-login-file",
            );
        }
        Ok(Self(url))
    }
}

/// `USER:PASSWORD`, or an API key and its secret.
pub struct Login(String, String);

impl FromStr for Login {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let line = Some(text.trim()).filter(|line| !line.contains(char::is_control));
        let (user, password) = line.and_then(|it| it.split_once(':')).ok_or("expected one line with USER:PASSWORD")?;
        Ok(Self(user.to_owned(), password.to_owned()))
    }
}

/// A schema as the registry has it.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Source {
    pub(crate) schema: String,
    pub(crate) schema_type: Option<String>,
    pub(crate) references: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
pub(crate) struct Reference {
    name: String,
    subject: String,
    version: i32,
}

impl Source {
    pub(crate) fn kind(&self) -> &str {
        self.schema_type.as_deref().unwrap_or("AVRO")
    }
}

pub(crate) enum Failure {
    /// It holds for every schema.
    OfRegistry(String),
    OfSchema(String),
}

pub(crate) struct Client {
    address: Url,
    login: Option<Login>,
    http: reqwest::Client,
}

impl Client {
    pub(crate) fn new(Address(address): Address, login: Option<Login>) -> Result<Self> {
        // It fails only if the process has a provider already.
        drop(Arc::unwrap_or_clone(tidelog_env::tls::provider()).install_default());
        let http = reqwest::Client::builder().timeout(PATIENCE).redirect(reqwest::redirect::Policy::none());
        Ok(Self { address, login, http: http.build().map_err(reason)? })
    }

    /// A schema, and by name those that it needs, each after the ones that it needs itself.
    pub(crate) async fn sources(&self, id: SchemaId) -> Result<(Source, Vec<(String, Source)>), Failure> {
        let (kind, mut room) = (if matches!(id, SchemaId::Number(_)) { "ids" } else { "guids" }, SOURCE_BYTES);
        let mut root = self.get(&["schemas", kind, &id.to_string()], &mut room).await?;
        if root.kind() == "JSON" {
            root.references = None;
        }
        let (mut path, mut done) = (Vec::<(String, Source)>::new(), Vec::new());
        loop {
            let user = path.last_mut().map_or(&mut root, |(_, source)| source);
            match user.references.as_mut().and_then(Vec::pop) {
                Some(next) if path.iter().chain(&done).any(|(name, _)| *name == next.name) => {}
                Some(_) if path.len() + done.len() >= REFERENCES => {
                    return Err(Failure::OfSchema(format!("it refers to more than {REFERENCES} others")));
                }
                Some(Reference { name, subject, version }) => {
                    path.push((
                        name,
                        self.get(&["subjects", &subject, "versions", &version.to_string()], &mut room).await?,
                    ));
                }
                None if path.is_empty() => return Ok((root, done)),
                None => done.extend(path.pop()),
            }
        }
    }

    async fn get(&self, segments: &[&str], room: &mut usize) -> Result<Source, Failure> {
        let mut url = self.address.clone();
        url.path_segments_mut().expect("the URL has a host").pop_if_empty().extend(segments);
        // Messages outlive the versions that they were written with.
        url.set_query((segments[0] == "subjects").then_some("deleted=true"));
        let mut request = self.http.get(url);
        if let Some(Login(user, password)) = &self.login {
            request = request.basic_auth(user, Some(password));
        }
        let (mut answer, mut body) = (request.send().await.map_err(unreachable)?, Vec::new());
        match answer.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => {
                return Err(Failure::OfSchema(format!("the registry has no {}", segments.join("/"))));
            }
            status if status.is_client_error() && status != StatusCode::UNAUTHORIZED => {
                return Err(Failure::OfSchema(format!("the registry answers {status}")));
            }
            status => return Err(Failure::OfRegistry(format!("the schema registry answers {status}"))),
        }
        while let Some(piece) = answer.chunk().await.map_err(unreachable)? {
            *room = room
                .checked_sub(piece.len())
                .ok_or_else(|| Failure::OfSchema(format!("it has over {SOURCE_BYTES} bytes")))?;
            body.extend(piece);
        }
        serde_json::from_slice(&body)
            .map_err(|error| Failure::OfSchema(format!("the registry's answer is no schema: {error}")))
    }
}

/// Readers of messages are not told the address.
fn unreachable(error: reqwest::Error) -> Failure {
    let error: &dyn std::error::Error = &error.without_url();
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    Failure::OfRegistry(format!("the schema registry cannot be reached: {cause}"))
}
