//! The flags that lock a node down, and the rule that it is not left open to a network by accident.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use tidelog_broker::{Access, IdentityProvider, SigningKey};
use tidelog_env::Env;
use tidelog_node::server::Limits;
use tidelog_oidc::{Issuer, Oidc};
use tidelog_proto::access::Digest;
use tidelog_proto::units::{duration_within, format_duration, parse_duration};
use tokio::sync::watch;

use crate::credentials::read_token;
use crate::exit::Usage;

const TOKEN_LOOK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args, Default)]
#[command(next_help_heading = "Security")]
pub(crate) struct SecurityArgs {
    /// Speak only TLS, with the certificates that `tidelog certs` has made in this folder; a broker then needs tokens
    #[arg(long, value_name = "DIR")]
    pub(crate) tls_dir: Option<PathBuf>,
    /// Allow an address other than loopback without TLS, and with TLS a broker without tokens
    #[arg(long)]
    pub(crate) insecure: bool,
}

impl SecurityArgs {
    /// What the node runs on.
    pub(crate) async fn env(&self) -> Result<Env, Usage> {
        match &self.tls_dir {
            Some(dir) => tidelog_node::tls::with_node_tls(&Env::real(), dir)
                .await
                .map_err(|error| Usage(format!("--tls-dir: {error}"))),
            None => Ok(Env::real()),
        }
    }

    /// Fails if a port that is `bound` would let anyone in, or carry tokens in the clear.
    pub(crate) fn check(&self, bound: SocketAddr) -> Result<(), Usage> {
        if self.tls_dir.is_some() || self.insecure || bound.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        Err(Usage(format!(
            "{} is not loopback, so other machines could reach this node unchecked; give --tls-dir \
             (see `tidelog certs`), or --insecure if the network is trusted",
            bound.ip()
        )))
    }

    /// Fails if a broker in a process of its own is to need tokens without TLS. clap's `requires` would overlook a
    /// setting that comes from a variable or a file.
    pub(crate) fn check_tokens(&self, admin_token_file: Option<&Path>) -> Result<(), Usage> {
        if admin_token_file.is_some() && self.tls_dir.is_none() {
            let why = "--admin-token-file needs --tls-dir: only by their certificates can nodes be told from clients";
            return Err(Usage(why.to_owned()));
        }
        Ok(())
    }
}

#[derive(Args, Default)]
pub(crate) struct OidcArgs {
    /// Also take this provider's OIDC tokens, with the rights of the tokens that are for their claims
    #[arg(long, value_name = "URL")]
    oidc_issuer: Option<Issuer>,
    /// The `aud` that those must have
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    oidc_audience: Vec<String>,
}

impl OidcArgs {
    /// The same for a broker in another process.
    pub(crate) fn flags(&self) -> impl Iterator<Item = String> {
        let issuer = self.oidc_issuer.iter().map(|issuer| format!("--oidc-issuer={issuer}"));
        issuer.chain(self.oidc_audience.iter().map(|audience| format!("--oidc-audience={audience}")))
    }
}

/// What only a broker has.
#[derive(Args)]
#[command(next_help_heading = "Security")]
pub(super) struct ClientsArgs {
    /// Need a token of every client, and give the one in this file every right; it is read again when it changes
    #[arg(long, value_name = "FILE")]
    pub(super) admin_token_file: Option<PathBuf>,
    /// Give each token an access key for the SQS API, by the secret in this file; all brokers need the same
    #[arg(long, value_name = "FILE")]
    signing_key_file: Option<PathBuf>,
    #[command(flatten)]
    oidc: OidcArgs,
    /// The most connections of clients
    #[arg(long, value_name = "N", value_parser = count(), default_value_t = Limits::default().connections)]
    max_connections: usize,
    /// The most of those from one IP address
    #[arg(long, value_name = "N", value_parser = count(), default_value_t = Limits::default().connections_per_address)]
    max_connections_per_address: usize,
    /// How long a connection may go without a call
    #[arg(long, value_name = "DURATION", value_parser = parse_idle_timeout)]
    #[arg(default_value = format_duration(Limits::default().idle_timeout))]
    idle_timeout: Duration,
}

impl ClientsArgs {
    pub(super) fn limits(&self) -> Limits {
        let &Self { max_connections, max_connections_per_address, idle_timeout, .. } = self;
        Limits { connections: max_connections, connections_per_address: max_connections_per_address, idle_timeout }
    }

    pub(super) fn signing_key(&self) -> Result<Option<SigningKey>, Usage> {
        let secret = self.signing_key_file.as_deref().map(read_token).transpose();
        Ok(secret.map_err(|problem| Usage(format!("--signing-key-file {problem}")))?.as_ref().map(SigningKey::new))
    }

    pub(super) fn identity_provider(&self, access: &Access) -> Result<Option<Arc<dyn IdentityProvider>>, Usage> {
        let why = match (&self.oidc.oidc_issuer, &self.oidc.oidc_audience[..], access) {
            (None, [], _) => return Ok(None),
            (Some(issuer), audiences @ [_, ..], Access::Tokens(_)) => {
                match Oidc::new(issuer.clone(), audiences.to_vec()) {
                    Ok(provider) => return Ok(Some(Arc::new(provider))),
                    Err(cause) => format!("--oidc-issuer: {cause}"),
                }
            }
            (Some(_), [_, ..], _) => {
                "--oidc-issuer needs --admin-token-file: this broker would let anyone in".to_owned()
            }
            _ => {
                "--oidc-issuer and --oidc-audience go together: a token for another service must be refused".to_owned()
            }
        };
        Err(Usage(why))
    }

    pub(super) fn access(&self, security: &SecurityArgs) -> Result<Access, Usage> {
        let Some(path) = self.admin_token_file.clone() else {
            return Ok(match security {
                SecurityArgs { insecure: true, .. } => Access::Open,
                SecurityArgs { tls_dir: Some(_), .. } => Access::Tokens(watch::channel(None).1),
                SecurityArgs { tls_dir: None, .. } => Access::Loopback,
            });
        };
        let first = read_token(&path).map_err(|problem| Usage(format!("--admin-token-file {problem}")))?;
        let (current, digest) = watch::channel(Some(first.digest()));
        tokio::spawn(follow_token(path, current));
        Ok(Access::Tokens(digest))
    }
}

/// Emptying or removing the file revokes its token.
async fn follow_token(path: PathBuf, current: watch::Sender<Option<Digest>>) {
    while !current.is_closed() {
        tokio::time::sleep(TOKEN_LOOK_INTERVAL).await;
        let path = path.clone();
        let token = Env::real().on_disk(move |_| read_token(&path)).await;
        let digest = token.as_ref().ok().map(|token| token.digest());
        if current.send_if_modified(|current| std::mem::replace(current, digest) != digest) {
            match token {
                Ok(_) => tracing::info!(target: tidelog_broker::AUDIT_LOG, action = "reload admin token"),
                Err(problem) => tracing::warn!(problem, "the admin token's file holds no token now"),
            }
        }
    }
}

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

fn parse_idle_timeout(text: &str) -> tidelog_proto::Result<Duration> {
    duration_within("idle-timeout", parse_duration(text)?, Duration::from_secs(1)..=Duration::from_secs(7 * 24 * 3600))
}
