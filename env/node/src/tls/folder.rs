//! A node's folder of certificates, and the configurations that are made from it.
//!
//! | file | holds |
//! |---|---|
//! | `ca.crt` | the authorities that sign nodes' certificates |
//! | `tls.crt`, `tls.key` | this node's chain and key |
//! | `public.crt`, `public.key` | optional: what clients are shown instead |
//! | `clients.crt` | optional: the authorities that sign clients' certificates |
//!
//! Files are replaced one after another, so a set that does not fit together changes nothing.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::UnixTime;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tidelog_env::tls::{TlsError, authorities, certified, client_config, provider, read};
use tidelog_env::{Env, Task};
use tokio::sync::watch;

use super::{NODE_NAME, certificate, node_name};

const CLIENTS: &str = "clients.crt";

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// Follows the files for as long as it lives.
pub(super) struct Folder {
    identity: watch::Receiver<Arc<Identity>>,
    pub(super) expiry: watch::Sender<i64>,
    _following: Task,
}

/// One set of files, ready for handshakes.
pub(super) struct Identity {
    pub(super) for_clients: Arc<ServerConfig>,
    pub(super) for_nodes: Arc<ServerConfig>,
    pub(super) to_nodes: Arc<ClientConfig>,
    /// Whether an authority for clients may sign only some names.
    pub(super) constrains_clients: bool,
    expires_at: i64,
}

impl Folder {
    pub(super) async fn open(env: &Env, dir: &Path) -> Result<Arc<Self>, TlsError> {
        let files = Files::read(env, dir).await?;
        let identity = files.identity(env)?;
        let expiry = watch::Sender::new(identity.expires_at);
        let (current, identity) = watch::channel(Arc::new(identity));
        let _following = tidelog_env::spawn(follow(env.clone(), files, current, expiry.clone()));
        Ok(Arc::new(Self { identity, expiry, _following }))
    }

    pub(super) fn identity(&self) -> Arc<Identity> {
        self.identity.borrow().clone()
    }
}

async fn follow(env: Env, mut in_use: Files, current: watch::Sender<Arc<Identity>>, expiry: watch::Sender<i64>) {
    let mut failures = 0_u64;
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        let files = Files::read(&env, &in_use.dir).await;
        if files.as_ref() == Ok(&in_use) {
            failures = 0;
            continue;
        }
        match files.and_then(|files| Ok((files.identity(&env)?, files))) {
            Ok((identity, files)) => {
                expiry.send_replace(identity.expires_at);
                current.send_replace(Arc::new(identity));
                (in_use, failures) = (files, 0);
                tracing::info!("the certificates are reloaded");
            }
            Err(error) => {
                failures += 1;
                // The first look may have come in the middle of a renewal.
                if failures == 2 {
                    tracing::warn!(%error, "the new certificates cannot be used; going on with the old ones");
                }
            }
        }
    }
}

#[derive(PartialEq, Eq)]
struct Files {
    dir: PathBuf,
    authorities: Vec<u8>,
    own: Pair,
    public: Option<Pair>,
    of_clients: Option<Vec<u8>>,
}

/// A chain and its key.
#[derive(PartialEq, Eq)]
struct Pair {
    path: PathBuf,
    chain: Vec<u8>,
    key: Vec<u8>,
}

impl Files {
    async fn read(env: &Env, dir: &Path) -> Result<Self, TlsError> {
        let dir = dir.to_owned();
        let read_all = move || {
            let [public, of_clients] =
                ["public.crt", CLIENTS].map(|name| Some(dir.join(name)).filter(|path| path.exists()));
            let of_clients = of_clients.as_deref().map(read).transpose()?;
            let (authorities, own) = (read(&dir.join("ca.crt"))?, Pair::read(dir.join("tls.crt"))?);
            Ok(Self { authorities, own, public: public.map(Pair::read).transpose()?, of_clients, dir })
        };
        env.on_disk(move |_| read_all()).await
    }

    /// Checks this node's certificate as the other nodes will, since their refusals would be harder to read.
    fn identity(&self, env: &Env) -> Result<Identity, TlsError> {
        let roots = Arc::new(authorities(&self.dir.join("ca.crt"), &self.authorities)?);
        let own = self.own.certified()?;
        let public = self.public.as_ref().map_or(Ok(own.clone()), Pair::certified)?;
        let of_servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider()).build();
        let of_clients = WebPkiClientVerifier::builder_with_provider(roots, provider()).build();
        let (of_servers, of_clients) = (of_servers.expect("there is a root"), of_clients.expect("there is a root"));

        let now = UnixTime::since_unix_epoch(env.clock.now().duration_since(UNIX_EPOCH).unwrap_or_default());
        let (leaf, rest) = own.cert.split_first().expect("a chain is not empty");
        let checked = of_servers.verify_server_cert(leaf, rest, &node_name(), &[], now);
        checked.and_then(|_| of_clients.verify_client_cert(leaf, rest, now)).map_err(|error| {
            let wanted =
                format!("be current, signed by ca.crt, for servers and clients, and have the name {NODE_NAME}");
            TlsError::new(&self.own.path, format!("{error}; it must {wanted}, as those of `tidelog certs` do"))
        })?;

        let shown = [&own, &public].into_iter().filter_map(|pair| certificate::describe(&pair.cert[..1], false));
        let expires_at = shown.map(|it| it.expires_at).min().unwrap_or_default();
        let [own, public] = [own, public].map(|pair| Arc::new(SingleCertAndKey::from(pair)));
        let server = || {
            let builder = ServerConfig::builder_with_provider(provider());
            builder.with_safe_default_protocol_versions().expect("ring has them")
        };
        let outside = self.of_clients.as_ref().map(|pem| authorities(&self.dir.join(CLIENTS), pem)).transpose()?;
        let constrains_clients = outside.iter().flat_map(|it| &it.roots).any(|root| root.name_constraints.is_some());
        let mut for_clients = server().with_client_cert_verifier(of_outsiders(outside)).with_cert_resolver(public);
        for_clients.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        let for_nodes = server().with_client_cert_verifier(of_clients).with_cert_resolver(own.clone());
        let to_nodes = client_config().with_webpki_verifier(of_servers).with_client_cert_resolver(own);
        Ok(Identity {
            for_clients: Arc::new(for_clients),
            for_nodes: Arc::new(for_nodes),
            to_nodes: Arc::new(to_nodes),
            constrains_clients,
            expires_at,
        })
    }
}

/// Clients are asked for a certificate only if there are authorities for them, and need not show one.
fn of_outsiders(roots: Option<RootCertStore>) -> Arc<dyn ClientCertVerifier> {
    let Some(roots) = roots else { return WebPkiClientVerifier::no_client_auth() };
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
    verifier.allow_unauthenticated().build().expect("there is a root")
}

impl Pair {
    fn read(path: PathBuf) -> Result<Self, TlsError> {
        Ok(Self { chain: read(&path)?, key: read(&path.with_extension("key"))?, path })
    }

    fn certified(&self) -> Result<Arc<CertifiedKey>, TlsError> {
        certified((&self.path, &self.chain), (&self.path.with_extension("key"), &self.key))
    }
}
