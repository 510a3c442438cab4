//! The network: byte streams between `HOST:PORT` addresses.

use std::io;
use std::net::SocketAddr;

use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

/// An open connection.
pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Connection for T {}

/// A bound port.
pub trait Listener: Send + Sync + 'static {
    /// Waits for the next connection. Safe to cancel.
    fn accept(&self) -> BoxFuture<'_, io::Result<Box<dyn Connection>>>;

    /// The bound address, with the real port if port 0 was asked for.
    fn address(&self) -> SocketAddr;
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
    fn accept(&self) -> BoxFuture<'_, io::Result<Box<dyn Connection>>> {
        Box::pin(async move { without_delay(self.socket.accept().await?.0) })
    }

    fn address(&self) -> SocketAddr {
        self.address
    }
}

fn without_delay(stream: TcpStream) -> io::Result<Box<dyn Connection>> {
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}
