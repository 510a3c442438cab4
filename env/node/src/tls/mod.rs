//! A node's TLS, as a [`Network`] on top of another.
//!
//! Nodes know each other by a certificate from the cluster's CA that has the name [`NODE_NAME`], and not by their
//! addresses, which change. A node asks for that name when it connects, and only then is it asked for a certificate in
//! turn. So one port serves nodes and clients, and a browser is not prompted unless the folder has
//! authorities for clients.

mod certificate;
mod folder;

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use futures::future::BoxFuture;
use rustls::client::verify_server_name;
use rustls::pki_types::ServerName;
use rustls::server::{Acceptor, ParsedCertificate};
use tidelog_env::Env;
use tidelog_env::network::{Arrival, Connection, Greeted, Listener, Network, Peer};
use tidelog_env::tls::{TlsError, connect};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio_rustls::LazyConfigAcceptor;

use self::folder::{Folder, Identity};

/// The DNS name that makes a certificate a node's.
pub const NODE_NAME: &str = "tidelog-node";

/// The first byte of every TLS connection.
const HANDSHAKE_RECORD: u8 = 22;

const NOT_TLS: &[u8] = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: 35\r\n\r\n\
    This port speaks TLS: use https://\n";

/// The same world, in which this is a node with the certificates in `dir`. They are read again when they change.
pub async fn with_node_tls(env: &Env, dir: &Path) -> Result<Env, TlsError> {
    let folder = Folder::open(env, dir).await?;
    Ok(Env { network: Arc::new(NodeNetwork { plain: env.network.clone(), folder }), ..env.clone() })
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

struct Port {
    plain: Box<dyn Listener>,
    folder: Arc<Folder>,
}

impl Listener for Port {
    fn accept(&self) -> BoxFuture<'_, io::Result<Arrival>> {
        Box::pin(async move {
            let (Arrival { from, room, handshake }, identity) = (self.plain.accept().await?, self.folder.identity());
            Ok(Arrival {
                from,
                room,
                handshake: Box::pin(async move { greet(handshake.await?.connection, &identity).await }),
            })
        })
    }

    fn address(&self) -> SocketAddr {
        self.plain.address()
    }

    fn certificate_expiry(&self) -> Option<watch::Receiver<i64>> {
        Some(self.folder.expiry.subscribe())
    }
}

async fn greet(mut plain: Box<dyn Connection>, identity: &Identity) -> io::Result<Greeted> {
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
        let connection = hello.into_stream(identity.for_clients.clone()).await?;
        let shown = connection.get_ref().1.peer_certificates();
        let certificate =
            shown.and_then(|chain| certificate::describe(chain, identity.constrains_clients)).map(Arc::new);
        return Ok(Greeted { connection: Box::new(connection), peer: Peer::Client, certificate });
    }
    let connection = hello.into_stream(identity.for_nodes.clone()).await?;
    // The CA may also sign certificates that are not nodes'.
    let shown = connection.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let shown = shown.and_then(|certificate| ParsedCertificate::try_from(certificate).ok());
    let is_node = shown.is_some_and(|certificate| verify_server_name(&certificate, &node_name()).is_ok());
    let peer = if is_node { Peer::Node } else { Peer::Client };
    Ok(Greeted { connection: Box::new(connection), peer, certificate: None })
}

fn node_name() -> ServerName<'static> {
    ServerName::try_from(NODE_NAME).expect("it is a DNS name")
}
