//! TLS, as a [`Network`] on top of another.
//!
//! Nodes know each other by a certificate from the cluster's CA that has the name [`NODE_NAME`], and not by their
//! addresses, which change. A node asks for that name when it connects, and only then is it asked for a certificate in
//! turn. So one port serves nodes and clients, and a browser is never prompted.

mod folder;

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::BoxFuture;
use prometheus_client::registry::Registry;
use rustls::client::verify_server_name;
use rustls::pki_types::ServerName;
use rustls::server::{Acceptor, ParsedCertificate};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use self::folder::{Folder, Identity};
use crate::Env;
use crate::network::{Arrival, Connection, Listener, Network, Peer};

/// The DNS name that makes a certificate a node's.
pub const NODE_NAME: &str = "tidelog-node";

/// The first byte of every TLS connection.
const HANDSHAKE_RECORD: u8 = 22;

const NOT_TLS: &[u8] = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: 35\r\n\r\n\
    This port speaks TLS: use https://\n";

/// A certificate or a key that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct TlsError {
    path: PathBuf,
    problem: String,
}

impl TlsError {
    fn new(path: &Path, problem: impl ToString) -> Self {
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
        Ok(Self::of(folder::authorities(path, &folder::read(path)?)?))
    }

    /// Those of the operating system.
    pub fn system() -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Self::of(roots)
    }

    fn of(roots: RootCertStore) -> Self {
        let mut config = folder::client_config().with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec()];
        Self(Arc::new(config))
    }
}

impl Env {
    /// The same world, in which this is a node with the certificates in `dir`. They are read again when they change.
    pub async fn with_node_tls(&self, dir: &Path) -> Result<Self, TlsError> {
        let folder = Folder::open(self, dir).await?;
        Ok(Self { network: Arc::new(NodeNetwork { plain: self.network.clone(), folder }), ..self.clone() })
    }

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

struct NodeNetwork {
    plain: Arc<dyn Network>,
    folder: Arc<Folder>,
}

impl Network for NodeNetwork {
    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(async move {
            Ok(Box::new(Port { plain: self.plain.listen(address).await?, folder: self.folder.clone() }) as _)
        })
    }

    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Connection>>> {
        Box::pin(connect(&*self.plain, address, NODE_NAME, self.folder.identity().to_nodes.clone()))
    }
}

async fn connect(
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

struct Port {
    plain: Box<dyn Listener>,
    folder: Arc<Folder>,
}

impl Listener for Port {
    fn accept(&self) -> BoxFuture<'_, io::Result<Arrival>> {
        Box::pin(async move {
            let (Arrival { from, room, handshake }, identity) = (self.plain.accept().await?, self.folder.identity());
            Ok(Arrival { from, room, handshake: Box::pin(async move { greet(handshake.await?.0, &identity).await }) })
        })
    }

    fn address(&self) -> SocketAddr {
        self.plain.address()
    }

    fn register_metrics(&self, registry: &mut Registry) {
        let help = "When the first of this node's certificates expires";
        registry.register("certificate_expiry_timestamp_seconds", help, self.folder.expiry.clone());
    }
}

async fn greet(mut plain: Box<dyn Connection>, identity: &Identity) -> io::Result<(Box<dyn Connection>, Peer)> {
    let (mut first, mut acceptor) = (Vec::with_capacity(4 << 10), Acceptor::default());
    plain.read_buf(&mut first).await?;
    match first.first() {
        Some(&HANDSHAKE_RECORD) => {}
        Some(_) => return plain.write_all(NOT_TLS).await.and(Err(io::Error::other("it does not speak TLS"))),
        None => return Err(io::ErrorKind::UnexpectedEof.into()),
    }
    let mut unread = &first[..];
    while !unread.is_empty() {
        acceptor.read_tls(&mut unread)?;
    }
    let hello = match acceptor.accept().map_err(|(error, _)| io::Error::other(error))? {
        Some(accepted) => tokio_rustls::StartHandshake::from_parts(accepted, plain),
        None => LazyConfigAcceptor::new(acceptor, plain).await?,
    };
    if hello.client_hello().server_name() != Some(NODE_NAME) {
        return Ok((Box::new(hello.into_stream(identity.for_clients.clone()).await?), Peer::Client));
    }
    let connection = hello.into_stream(identity.for_nodes.clone()).await?;
    // The CA may also sign certificates that are not nodes'.
    let shown = connection.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let shown = shown.and_then(|certificate| ParsedCertificate::try_from(certificate).ok());
    let is_node = shown.is_some_and(|certificate| verify_server_name(&certificate, &node_name()).is_ok());
    Ok((Box::new(connection), if is_node { Peer::Node } else { Peer::Client }))
}

fn node_name() -> ServerName<'static> {
    ServerName::try_from(NODE_NAME).expect("it is a DNS name")
}
