//! Calls to Kafka's brokers. Each has a connection to itself, which is kept for the next.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{RequestHeader, ResponseHeader, SaslAuthenticateRequest, SaslHandshakeRequest};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use parking_lot::Mutex;
use rsasl::prelude::{Mechname, SASLClient, SASLConfig};
use tidelog_client::Trust;
use tidelog_env::Env;
use tidelog_env::network::Connection;
use tidelog_proto::{Error, ErrorCode, Result, limits};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

const CALL_TIME: Duration = Duration::from_secs(15);
const CALLS_AT_ONCE: usize = 2 * crate::COPIES_AT_ONCE;

/// A broker closes a connection that is idle for ten minutes, or whose login has expired.
const LIFETIME: Duration = Duration::from_secs(300);

/// How to reach a Kafka.
#[derive(Clone)]
pub struct KafkaOptions {
    /// Some of its brokers, each `HOST:PORT`.
    pub servers: Vec<String>,
    /// Present if they speak TLS.
    pub trust: Option<Trust>,
    /// Present if they ask for SASL.
    pub login: Option<Login>,
}

/// A user of Kafka.
#[derive(Clone)]
pub struct Login {
    /// `PLAIN`, `SCRAM-SHA-256` or `SCRAM-SHA-512`.
    pub mechanism: String,
    /// Its name.
    pub user: String,
    /// Its password.
    pub password: String,
}

struct Link {
    stream: Box<dyn Connection>,
    opened_at: Instant,
}

pub(super) struct Connections {
    env: Env,
    login: Option<Login>,
    idle: Mutex<BTreeMap<String, Vec<Link>>>,
    turns: Semaphore,
}

impl Connections {
    pub(super) fn new(env: &Env, KafkaOptions { trust, login, .. }: KafkaOptions) -> Self {
        let env = trust.as_ref().map_or_else(|| env.clone(), |trust| env.with_client_tls(trust));
        Self { env, login, idle: Mutex::default(), turns: Semaphore::new(CALLS_AT_ONCE) }
    }

    pub(super) async fn call<R: Request>(&self, address: &str, version: i16, request: &R) -> Result<R::Response> {
        let _turn = self.turns.acquire().await;
        let calling = async {
            let kept = self.idle.lock().get_mut(address).and_then(|links| {
                links.retain(|link| link.opened_at.elapsed() < LIFETIME);
                links.pop()
            });
            let mut link = match kept {
                Some(link) => link,
                None => self.open(address).await?,
            };
            let response = link.call(version, request).await.inspect_err(|_| drop(self.idle.lock().remove(address)))?;
            self.idle.lock().entry(address.to_owned()).or_default().push(link);
            Ok(response)
        };
        let answer =
            timeout(CALL_TIME, calling).await.unwrap_or_else(|_| Err(Error::unavailable("it does not answer")));
        answer.map_err(|error| error.within(address))
    }

    async fn open(&self, address: &str) -> Result<Link> {
        let stream = self.env.network.connect(address).await.map_err(|error| Error::unavailable(error.to_string()))?;
        let mut link = Link { stream, opened_at: Instant::now() };
        if let Some(login) = &self.login {
            link.log_in(login).await?;
        }
        Ok(link)
    }
}

impl Link {
    async fn call<R: Request>(&mut self, version: i16, request: &R) -> Result<R::Response> {
        let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
        let header = header.with_client_id(Some(StrBytes::from_static_str("tidelog-mirror")));
        let mut frame = BytesMut::zeroed(size_of::<u32>());
        let encoded =
            header.encode(&mut frame, R::header_version(version)).and_then(|()| request.encode(&mut frame, version));
        encoded.map_err(|error| Error::new(ErrorCode::Internal, error.to_string()))?;
        let length = (frame.len() - size_of::<u32>()) as u32;
        (&mut frame[..]).put_u32(length);
        self.stream.write_all(&frame).await.map_err(broken)?;
        self.stream.flush().await.map_err(broken)?;

        let length = self.stream.read_u32().await.map_err(broken)? as usize;
        if length > 2 * limits::FRAME_BYTES {
            return Err(broken(format_args!("its answer claims to have {length} bytes")));
        }
        let mut frame = BytesMut::zeroed(length);
        self.stream.read_exact(&mut frame).await.map_err(broken)?;
        let mut frame = frame.freeze();
        ResponseHeader::decode(&mut frame, R::Response::header_version(version)).map_err(broken)?;
        R::Response::decode(&mut frame, version).map_err(broken)
    }

    async fn log_in(&mut self, Login { mechanism, user, password }: &Login) -> Result<()> {
        let refused =
            |why: &dyn Display| Error::new(ErrorCode::Unauthenticated, format!("the login has failed: {why}"));
        let handshake = self.call(1, &SaslHandshakeRequest::default().with_mechanism(mechanism.clone().into())).await?;
        if handshake.error_code != 0 {
            let offered = Vec::from_iter(handshake.mechanisms.iter().map(StrBytes::as_str)).join(", ");
            return Err(refused(&format_args!("the broker takes no {mechanism} on this port; it offers [{offered}]")));
        }
        let config =
            SASLConfig::with_credentials(None, user.clone(), password.clone()).map_err(|error| refused(&error))?;
        let name = Mechname::parse(mechanism.as_bytes()).map_err(|error| refused(&error))?;
        let mut session = SASLClient::new(config).start_suggested(&[name]).map_err(|error| refused(&error))?;
        let mut challenge = None::<bytes::Bytes>;
        loop {
            let mut step = Vec::new();
            let state = session.step(challenge.as_deref(), &mut step).map_err(|error| refused(&error))?;
            if state.has_sent_message() {
                let answer = self.call(2, &SaslAuthenticateRequest::default().with_auth_bytes(step.into())).await?;
                if let Some(error) = ResponseError::try_from_code(answer.error_code) {
                    return Err(refused(&answer.error_message.map_or_else(|| error.to_string(), |it| it.to_string())));
                }
                challenge = Some(answer.auth_bytes);
            }
            if state.is_finished() {
                return Ok(());
            }
        }
    }
}

/// A broker ends the connection, and says nothing, if it expects TLS or a login or lacks a request's version.
fn broken(cause: impl Display) -> Error {
    Error::unavailable(format!(
        "{cause}; check that it is a Kafka of version 2.8 or later, and whether it needs TLS or a login"
    ))
}

/// What an answer's error code means to a mirror.
pub(super) fn check(code: i16) -> Result<()> {
    let Some(error) = ResponseError::try_from_code(code) else { return Ok(()) };
    let code = match error {
        ResponseError::TopicAuthorizationFailed
        | ResponseError::GroupAuthorizationFailed
        | ResponseError::ClusterAuthorizationFailed => ErrorCode::PermissionDenied,
        // The next look at the partition's start tells what has gone.
        ResponseError::OffsetOutOfRange => ErrorCode::Unavailable,
        _ if error.is_retriable() => ErrorCode::Unavailable,
        _ => ErrorCode::Internal,
    };
    Err(Error::new(code, format!("Kafka answers {error}")))
}
