//! Logins: by a client certificate, or by SASL with one of the [`MECHANISMS`].
//!
//! Until it has logged in, a client gets a few small requests and a few seconds, and nothing from any pool.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SaslAuthenticateResponse, SaslHandshakeResponse};
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use tidelog_broker_engine::access::{Authenticator, Caller, Challenge, ScramHash};
use tidelog_env::network::Connection;
use tidelog_node::server::Remote;
use tidelog_proto::{Error, ErrorCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::admin::cluster;
use super::frame::{self, Ending};
use super::request::{Header, PREFIX_BYTES, Request};
use super::{Door, text};

const MECHANISMS: [(&str, Due); 4] = [
    ("PLAIN", Due::Password),
    ("SCRAM-SHA-256", Due::ScramFirst(ScramHash::Sha256)),
    ("SCRAM-SHA-512", Due::ScramFirst(ScramHash::Sha512)),
    ("OAUTHBEARER", Due::Bearer),
];

const TIMEOUT: Duration = Duration::from_secs(10);
const REQUESTS: usize = 8;
const FRAME_BYTES: usize = 16 << 10;

/// What the client is to send next.
enum Due {
    /// An identity to act as, a user and a token, with a zero between each two. Only the token is looked at.
    Password,
    /// A header and then `NAME=VALUE` fields, each followed by a one (RFC 7628).
    Bearer,
    ScramFirst(ScramHash),
    ScramLast(Box<Challenge>),
}

impl Due {
    /// Takes the client's message. Returns the answer, and the caller if that was the last.
    async fn take(
        &mut self,
        authenticator: &Authenticator,
        remote: &Remote,
        message: &[u8],
    ) -> Result<(Bytes, Option<Caller>), Error> {
        let text = str::from_utf8(message).unwrap_or_default();
        let token = match self {
            Self::Password => text.splitn(3, '\0').nth(2),
            Self::Bearer => {
                let credentials = text.split('\u{1}').find_map(|field| field.strip_prefix("auth=")?.split_once(' '));
                credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token)
            }
            Self::ScramFirst(hash) => {
                let challenge = authenticator.challenge(*hash, message)?;
                let answer = challenge.text.clone().into();
                *self = Self::ScramLast(Box::new(challenge));
                return Ok((answer, None));
            }
            Self::ScramLast(challenge) => {
                let (caller, answer) = authenticator.with_scram(remote, challenge, message).await?;
                return Ok((answer.into(), Some(caller)));
            }
        };
        Ok((Bytes::new(), Some(authenticator.with_token(remote, token.unwrap_or_default().parse()).await?)))
    }
}

/// Who is at the other end of a connection. One whose certificate no token is for may still use SASL.
pub(super) async fn log_in(door: &Door, stream: &mut impl Connection, remote: &Remote) -> Result<Caller, Ending> {
    let authenticator = &door.engine.authenticator;
    if let Some(caller) = authenticator.without_token(remote) {
        return Ok(caller);
    }
    let why_not = match authenticator.with_certificate(remote).await {
        Some(Ok(caller)) => return Ok(caller),
        Some(Err(error)) => error.message,
        None => "the client has not logged in with SASL".to_owned(),
    };
    let found = tokio::time::timeout(TIMEOUT, converse(door, stream, remote)).await.map_err(|_| Ending::Left)??;
    found.ok_or_else(|| {
        authenticator.count_refusal("unauthenticated");
        why_not.into()
    })
}

/// `None` if the client asks for something else before it has logged in.
async fn converse(door: &Door, stream: &mut impl Connection, remote: &Remote) -> Result<Option<Caller>, Ending> {
    let (authenticator, mut due) = (&door.engine.authenticator, Due::Password);
    for _ in 0..REQUESTS {
        let mut frame = read(stream).await?;
        let prefix = frame.first_chunk::<PREFIX_BYTES>().ok_or_else(|| "a frame has no header".to_owned())?;
        let header = Header::parse(*prefix, frame.len())?;
        match header.decode(frame.split_off(PREFIX_BYTES))?.request {
            Request::ApiVersions(request) => {
                let (header, response) = cluster::api_versions(door, header, &request);
                answer(stream, header, &response).await?;
            }
            Request::SaslHandshake(request) => {
                let chosen = MECHANISMS.into_iter().find(|(name, _)| *name == request.mechanism.as_str());
                let refusal = chosen.is_none().then_some(ResponseError::UnsupportedSaslMechanism);
                answer(stream, header, &handshake(refusal)).await?;
                match chosen {
                    Some((_, first)) if header.version == 0 => {
                        return exchange_bare(authenticator, stream, remote, first).await.map(Some);
                    }
                    Some((_, first)) => due = first,
                    None => {}
                }
            }
            Request::SaslAuthenticate(request) => {
                let taken = due.take(authenticator, remote, &request.auth_bytes).await;
                match &taken {
                    Ok((bytes, _)) => {
                        answer(stream, header, &SaslAuthenticateResponse::default().with_auth_bytes(bytes.clone()))
                            .await?
                    }
                    Err(error) if error.code == ErrorCode::Unauthenticated => {
                        answer(stream, header, &refusal(ResponseError::SaslAuthenticationFailed, error)).await?
                    }
                    // Clients give up for good after a refusal, and try again after a closed connection.
                    Err(_) => {}
                }
                if let (_, Some(caller)) = taken? {
                    return Ok(Some(caller));
                }
            }
            _ => break,
        }
    }
    Ok(None)
}

/// After a handshake of version 0, the messages and their answers are frames without a header.
async fn exchange_bare(
    authenticator: &Authenticator,
    stream: &mut impl Connection,
    remote: &Remote,
    mut due: Due,
) -> Result<Caller, Ending> {
    loop {
        let (answer, caller) = due.take(authenticator, remote, &read(stream).await?).await?;
        stream.write_all(&[&(answer.len() as u32).to_be_bytes(), &answer[..]].concat()).await?;
        stream.flush().await?;
        if let Some(caller) = caller {
            return Ok(caller);
        }
    }
}

pub(super) fn handshake(error: Option<ResponseError>) -> SaslHandshakeResponse {
    let code = error.map_or(0, |error| error.code());
    SaslHandshakeResponse::default()
        .with_error_code(code)
        .with_mechanisms(MECHANISMS.map(|(name, _)| name.into()).into())
}

pub(super) fn refusal(error: ResponseError, why: impl ToString) -> SaslAuthenticateResponse {
    SaslAuthenticateResponse::default().with_error_code(error.code()).with_error_message(Some(text(why)))
}

async fn read(stream: &mut impl Connection) -> Result<Bytes, Ending> {
    let size_bytes = stream.read_u32().await? as usize;
    if size_bytes > FRAME_BYTES {
        return Err("a frame is too large for a client that has not logged in".to_owned().into());
    }
    let mut frame = vec![0; size_bytes];
    stream.read_exact(&mut frame).await?;
    Ok(frame.into())
}

async fn answer(
    stream: &mut impl Connection,
    header: Header,
    response: &(impl Encodable + HeaderVersion),
) -> Result<(), Ending> {
    stream.write_all(&frame::encode(header, response)?).await?;
    Ok(stream.flush().await?)
}
