//! The network: byte streams between `HOST:PORT` addresses.

use std::io;
use std::net::{IpAddr, SocketAddr};

use futures::future::BoxFuture;
use prometheus_client::registry::Registry;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

/// An open connection.
pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Connection for T {}

/// What a handshake has shown of the other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// The port has no TLS, so anyone may be a node.
    Unverified,
    /// It has not shown a node's certificate.
    Client,
    /// It has.
    Node,
}

/// A connection that has been accepted. Its handshake is apart, so that a slow one holds up no other.
pub struct Arrival {
    /// Where it comes from.
    pub from: IpAddr,
    /// It has no deadline of its own.
    pub handshake: BoxFuture<'static, io::Result<(Box<dyn Connection>, Peer)>>,
}

impl Arrival {
    /// One that needs no handshake.
    pub fn plain(connection: Box<dyn Connection>, from: SocketAddr) -> Self {
        Self { from: from.ip().to_canonical(), handshake: Box::pin(async { Ok((connection, Peer::Unverified)) }) }
    }
}

/// A bound port.
pub trait Listener: Send + Sync + 'static {
    /// Waits for the next connection. Safe to cancel.
    fn accept(&self) -> BoxFuture<'_, io::Result<Arrival>>;

    /// The bound address, with the real port if port 0 was asked for.
    fn address(&self) -> SocketAddr;

    /// Adds what the port itself has to show at `/metrics`.
    fn register_metrics(&self, _: &mut Registry) {}
}

/// Listens and connects.
pub trait Network: Send + Sync + 'static {
    /// Binds `HOST:PORT`.
    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>>;

    /// Connects to `HOST:PORT`.
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Connection>>>;
}

/// The operating system's TCP.
pub struct TcpNetwork;

#[expect(clippy::disallowed_methods, reason = "this is the seam")]
impl Network for TcpNetwork {
    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(async move {
            let socket = TcpListener::bind(address).await?;
            Ok(Box::new(BoundPort { address: socket.local_addr()?, socket }) as _)
        })
    }

    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Connection>>> {
        Box::pin(async move { without_delay(TcpStream::connect(address).await?) })
    }
}

struct BoundPort {
    socket: TcpListener,
    address: SocketAddr,
}

impl Listener for BoundPort {
    fn accept(&self) -> BoxFuture<'_, io::Result<Arrival>> {
        Box::pin(async move {
            let (stream, from) = self.socket.accept().await?;
            Ok(Arrival::plain(without_delay(stream)?, from))
        })
    }

    fn address(&self) -> SocketAddr {
        self.address
    }
}

fn without_delay(stream: TcpStream) -> io::Result<Box<dyn Connection>> {
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}
