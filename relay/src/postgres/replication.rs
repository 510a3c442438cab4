//! A connection in replication mode, which `tokio-postgres` does not offer: logging in, and a stream in both ways.
//!
//! The crates for this do not fit. pgwire-replication has no channel binding, so `channel_binding=require` could not be
//! kept, and pg_walstream needs libpq or a second cryptography library.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::frontend;
use tidelog_env::Env;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::Config;
use tokio_postgres::config::{self, SslMode};
use tokio_postgres::types::PgLsn;

use super::database::{Database, Host};
use super::session::{ANSWER_TIME, within};
use super::tls::Tls;
use super::{Socket, identifier};
use crate::{Error, Result};

/// The stream carries stamps, so nothing in it comes near this.
const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// A message's tag and length.
const HEADER_BYTES: usize = 5;

// What an authentication message asks for.
const DONE: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

pub(crate) struct Replication {
    socket: Socket,
    received: BytesMut,
}

impl Replication {
    /// Logs in to `host`.
    pub(crate) async fn open(env: &Env, database: &Database, host: &Host) -> Result<Self> {
        let opened = within(database.connect_time, async {
            let config = database.config_for(host);
            let (socket, binding) = secure(host.dial(env).await?, config.get_ssl_mode(), &database.tls, host).await?;
            let mut connection = Self { socket, received: BytesMut::new() };
            connection.log_in(&config, binding).await?;
            Ok(connection)
        });
        opened.await.map_err(|error| error.during(format_args!("cannot connect to {host} for replication")))
    }

    async fn log_in(&mut self, config: &Config, binding: Option<Vec<u8>>) -> Result<()> {
        let parameters = [
            ("user", config.get_user()),
            ("database", config.get_dbname()),
            ("options", config.get_options()),
            ("application_name", config.get_application_name()),
            ("replication", Some("database")),
            ("client_encoding", Some("UTF8")),
        ];
        let parameters = parameters.into_iter().filter_map(|(name, value)| Some((name, value?)));
        self.send(|out| frontend::startup_message(parameters, out)).await?;

        let password = config.get_password().unwrap_or_default();
        let must_bind = config.get_channel_binding() == config::ChannelBinding::Require;
        let binding = binding.filter(|_| config.get_channel_binding() != config::ChannelBinding::Disable);
        let (request, details) = self.authentication().await?;
        let offers_binding = details.split(|byte| *byte == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
        match (request, binding) {
            (SASL, Some(binding)) if offers_binding => {
                self.scram(SCRAM_SHA_256_PLUS, password, ChannelBinding::tls_server_end_point(binding)).await?;
            }
            _ if must_bind => return Err(Error::Setup("channel_binding=require, and the server offers none".into())),
            (SASL, Some(_)) => self.scram(SCRAM_SHA_256, password, ChannelBinding::unrequested()).await?,
            (SASL, None) => self.scram(SCRAM_SHA_256, password, ChannelBinding::unsupported()).await?,
            (MD5, _) => {
                let salt = details[..].try_into().map_err(|_| unexpected())?;
                let hash = md5_hash(config.get_user().unwrap_or_default().as_bytes(), password, salt);
                self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            (CLEARTEXT, _) => self.send(|out| frontend::password_message(password, out)).await?,
            (DONE, _) => {}
            _ => return Err(Error::Setup("the server asks for a login other than a password or a certificate".into())),
        }
        self.skip_to(b'Z').await
    }

    async fn scram(&mut self, mechanism: &str, password: &[u8], binding: ChannelBinding) -> Result<()> {
        let mut scram = ScramSha256::new(password, binding);
        self.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
        let (SASL_CONTINUE, challenge) = self.authentication().await? else { return Err(unexpected()) };
        scram.update(&challenge)?;
        self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
        let (SASL_FINAL, proof) = self.authentication().await? else { return Err(unexpected()) };
        Ok(scram.finish(&proof)?)
    }

    async fn authentication(&mut self) -> Result<(u32, Bytes)> {
        let (b'R', mut body) = self.receive().await? else { return Err(unexpected()) };
        Ok((body.try_get_u32().map_err(|_| unexpected())?, body))
    }

    /// Starts the stream of a publication's changes, from where `slot` was last confirmed.
    pub(crate) async fn start(&mut self, slot: &str, publication: &str) -> Result<()> {
        // The grammar of replication commands has no escapes but the doubled quote.
        let (slot, names) = (identifier(slot), identifier(publication).replace('\'', "''"));
        let command =
            format!("START_REPLICATION SLOT {slot} LOGICAL 0/0 (proto_version '1', publication_names '{names}')");
        self.send(|out| frontend::query(&command, out)).await?;
        within(ANSWER_TIME, self.skip_to(b'W')).await
    }

    /// The next piece of the stream. Safe to cancel.
    pub(crate) async fn next(&mut self) -> Result<Bytes> {
        loop {
            match self.receive().await? {
                (b'd', data) => return Ok(data),
                (b'c' | b'C', _) => return Err(Error::Outage("PostgreSQL has ended the replication stream".into())),
                _ => {}
            }
        }
    }

    /// Lets the slot move on to `position`. If `wants_reply`, the server answers with how far it has read its log.
    pub(crate) async fn confirm(&mut self, position: PgLsn, wants_reply: bool) -> Result<()> {
        let mut update = vec![b'r'];
        // Written, flushed and applied, and then the time, which only statistics use.
        [position.into(), position.into(), position.into(), 0].into_iter().for_each(|field| update.put_u64(field));
        update.put_u8(wants_reply.into());
        self.send(|out| frontend::CopyData::new(&update[..]).map(|data| data.write(out))).await
    }

    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut out = BytesMut::new();
        write(&mut out)?;
        within(ANSWER_TIME, async {
            self.socket.write_all(&out).await?;
            Ok(self.socket.flush().await?)
        })
        .await
    }

    async fn skip_to(&mut self, tag: u8) -> Result<()> {
        while self.receive().await?.0 != tag {}
        Ok(())
    }

    /// The next message's tag and body. Safe to cancel.
    async fn receive(&mut self) -> Result<(u8, Bytes)> {
        loop {
            if let Some(&[tag, ref length @ ..]) = self.received.first_chunk::<HEADER_BYTES>() {
                let total_bytes = u32::from_be_bytes(*length) as usize + 1;
                if !(HEADER_BYTES..=MAX_MESSAGE_BYTES).contains(&total_bytes) {
                    return Err(unexpected());
                }
                if self.received.len() >= total_bytes {
                    let body = self.received.split_to(total_bytes).freeze().split_off(HEADER_BYTES);
                    return if tag == b'E' { Err(server_error(&body)) } else { Ok((tag, body)) };
                }
            }
            self.received.reserve(16 << 10);
            if self.socket.read_buf(&mut self.received).await? == 0 {
                return Err(Error::Outage("PostgreSQL has closed the replication connection".into()));
            }
        }
    }
}

/// Asks for TLS if `mode` wants it. Also returns what binds a login to the server's certificate.
async fn secure(mut socket: Socket, mode: SslMode, tls: &Tls, host: &Host) -> Result<(Socket, Option<Vec<u8>>)> {
    if mode == SslMode::Disable {
        return Ok((socket, None));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match socket.read_u8().await? {
        b'S' => Ok(tls.handshake(&host.name, socket).await?),
        b'N' if mode == SslMode::Prefer => Ok((socket, None)),
        _ => Err(Error::Setup("the server offers no TLS, which `sslmode` requires".into())),
    }
}

fn server_error(fields: &[u8]) -> Error {
    let field = |tag: u8| fields.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(&[tag]));
    let [code, message, hint] = b"CMH".map(|tag| field(tag).map(String::from_utf8_lossy));
    Error::from_server(&code.unwrap_or_default(), &message.unwrap_or_default(), hint.as_deref())
}

fn unexpected() -> Error {
    Error::Outage("PostgreSQL sent a message that does not belong in the replication protocol".into())
}
