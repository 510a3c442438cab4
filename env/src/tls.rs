//! A client's TLS, as a [`Network`] on top of another, and the reading of certificates.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::BoxFuture;
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier};
use tokio_rustls::TlsConnector;

use crate::Env;
use crate::network::{Connection, Listener, Network};

/// More than a bundle of every public authority.
const FILE_BYTES: u64 = 1 << 20;

/// A certificate or a key that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct TlsError {
    path: PathBuf,
    problem: String,
}

impl TlsError {
    /// What is wrong with the file at `path`.
    pub fn new(path: &Path, problem: impl ToString) -> Self {
        Self { path: path.to_owned(), problem: problem.to_string() }
    }
}

/// The authorities whose certificates a client believes.
#[derive(Clone, Debug)]
pub struct Trust(Arc<ClientConfig>);

impl Trust {
    /// Those in a PEM file.
    pub fn file(path: impl AsRef<Path>) -> Result<Self, TlsError> {
        let path = path.as_ref();
        Ok(Self::of(authorities(path, &read(path)?)?))
    }

    /// Those of the operating system.
    pub fn system() -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Self::of(roots)
    }

    /// The same for a client that shows a certificate of its own, from two PEM files.
    pub fn showing(self, chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self, TlsError> {
        let [chain, key] = [chain.as_ref(), key.as_ref()];
        let (own, mut config) = (certified((chain, &read(chain)?), (key, &read(key)?))?, Arc::unwrap_or_clone(self.0));
        config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(own));
        // A session of the client without the certificate must not be resumed.
        config.resumption = Resumption::default();
        Ok(Self(Arc::new(config)))
    }

    fn of(roots: RootCertStore) -> Self {
        let mut config = client_config().with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec()];
        Self(Arc::new(config))
    }
}

impl Env {
    /// The same world, in which whatever is connected to must show a certificate for its host.
    #[must_use]
    pub fn with_client_tls(&self, trust: &Trust) -> Self {
        Self { network: Arc::new(ClientNetwork { plain: self.network.clone(), trust: trust.clone() }), ..self.clone() }
    }
}

struct ClientNetwork {
    plain: Arc<dyn Network>,
    trust: Trust,
}

impl Network for ClientNetwork {
    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        self.plain.listen(address)
    }

    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Connection>>> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        Box::pin(connect(&*self.plain, address, host, self.trust.0.clone()))
    }
}

/// Connects to `address`, which must show a certificate for `name`.
pub async fn connect(
    plain: &dyn Network,
    address: &str,
    name: &str,
    config: Arc<ClientConfig>,
) -> io::Result<Box<dyn Connection>> {
    let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
    let connection = plain.connect(address).await?;
    match TlsConnector::from(config).connect(name, connection).await {
        Ok(connection) => Ok(Box::new(connection)),
        Err(error) => Err(io::Error::other(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidMessage(_)) => "the port does not speak TLS".to_owned(),
            _ => format!("the TLS handshake failed: {error}"),
        })),
    }
}

/// A file of certificates or a key, without the byte order marks that would hide the first line of each.
pub fn read(path: &Path) -> Result<Vec<u8>, TlsError> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(FILE_BYTES).read_to_end(&mut bytes));
    read.map_err(|error| TlsError::new(path, format!("cannot read it: {error}")))?;
    Ok(String::from_utf8_lossy(&bytes).replace('\u{feff}', "").into())
}

/// The authorities in the `pem` that `path` holds.
pub fn authorities(path: &Path, pem: &[u8]) -> Result<RootCertStore, TlsError> {
    let mut roots = RootCertStore::empty();
    let added = certificates(path, pem)?.into_iter().try_for_each(|certificate| roots.add(certificate));
    added.map(|()| roots).map_err(|error| TlsError::new(path, error))
}

/// The certificates in the `pem` that `path` holds.
pub fn certificates(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let parsed = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    parsed.filter(|all| !all.is_empty()).ok_or_else(|| TlsError::new(path, "it holds no certificate in PEM form"))
}

/// A chain and its key, each as a path and the PEM that it holds.
pub fn certified(chain: (&Path, &[u8]), (path, pem): (&Path, &[u8])) -> Result<Arc<CertifiedKey>, TlsError> {
    let chain = certificates(chain.0, chain.1)?;
    let key = PrivateKeyDer::from_pem_slice(pem)
        .map_err(|_| TlsError::new(path, "it holds no private key in PEM form, or one with a password"))?;
    let certified = CertifiedKey::from_der(chain, key, &provider());
    certified.map(Arc::new).map_err(|error| TlsError::new(path, format!("it does not fit its certificate: {error}")))
}

/// The start of every client's configuration.
pub fn client_config() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().expect("ring has them")
}

/// The build's cryptography.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, and is the build's one provider")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
