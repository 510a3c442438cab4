//! SASL/PLAIN, with a token as the password. The user's name is not looked at.
//!
//! Until it has logged in, a client gets a few small requests and a few seconds, and nothing from any pool.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SaslAuthenticateResponse, SaslHandshakeResponse};
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use tidelog_broker_engine::access::{Authenticator, Caller};
use tidelog_env::network::Connection;
use tidelog_node::server::Remote;
use tidelog_proto::{Error, ErrorCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::admin::cluster;
use super::frame::{self, Ending};
use super::request::{Header, PREFIX_BYTES, Request};
use super::{Door, text};

const MECHANISM: &str = "PLAIN";

const TIMEOUT: Duration = Duration::from_secs(10);
const REQUESTS: usize = 8;
const FRAME_BYTES: usize = 16 << 10;

/// Who is at the other end of a connection.
pub(super) async fn log_in(door: &Door, stream: &mut impl Connection, remote: Remote) -> Result<Caller, Ending> {
    match door.engine.authenticator.without_token(remote) {
        Some(caller) => Ok(caller),
        None => tokio::time::timeout(TIMEOUT, converse(door, stream, remote)).await.map_err(|_| Ending::Left)?,
    }
}

async fn converse(door: &Door, stream: &mut impl Connection, remote: Remote) -> Result<Caller, Ending> {
    let authenticator = &door.engine.authenticator;
    for _ in 0..REQUESTS {
        let mut frame = read(stream).await?;
        let prefix = frame.first_chunk::<PREFIX_BYTES>().ok_or_else(|| "a frame has no header".to_owned())?;
        let header = Header::parse(*prefix, frame.len())?;
        match header.decode(frame.split_off(PREFIX_BYTES))?.request {
            Request::ApiVersions(request) => {
                let (header, response) = cluster::api_versions(door, header, &request);
                answer(stream, header, &response).await?;
            }
            Request::SaslHandshake(request) if request.mechanism.as_str() != MECHANISM => {
                answer(stream, header, &handshake(Some(ResponseError::UnsupportedSaslMechanism))).await?;
            }
            // After version 0, the credentials and their answer are frames without a header.
            Request::SaslHandshake(_) if header.version == 0 => {
                answer(stream, header, &handshake(None)).await?;
                let caller = check(authenticator, remote, &read(stream).await?).await?;
                stream.write_u32(0).await?;
                return Ok(stream.flush().await.map(|()| caller)?);
            }
            Request::SaslHandshake(_) => answer(stream, header, &handshake(None)).await?,
            Request::SaslAuthenticate(request) => {
                let caller = check(authenticator, remote, &request.auth_bytes).await;
                match &caller {
                    Ok(_) => answer(stream, header, &SaslAuthenticateResponse::default()).await?,
                    Err(error) if error.code == ErrorCode::Unauthenticated => {
                        answer(stream, header, &refusal(ResponseError::SaslAuthenticationFailed, error)).await?
                    }
                    // Clients give up for good after a refusal, and try again after a closed connection.
                    Err(_) => {}
                }
                return Ok(caller?);
            }
            _ => break,
        }
    }
    authenticator.count_refusal("unauthenticated");
    Err("the client has not logged in with SASL/PLAIN".to_owned().into())
}

/// The credentials are an identity to act as, a user and a password, with a zero between each two.
async fn check(authenticator: &Authenticator, remote: Remote, credentials: &[u8]) -> Result<Caller, Error> {
    let password = str::from_utf8(credentials).ok().and_then(|text| text.splitn(3, '\0').nth(2));
    authenticator.with_token(remote, password.unwrap_or_default().parse()).await
}

pub(super) fn handshake(error: Option<ResponseError>) -> SaslHandshakeResponse {
    let code = error.map_or(0, |error| error.code());
    SaslHandshakeResponse::default().with_error_code(code).with_mechanisms(vec![MECHANISM.into()])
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
