//! The network: byte streams between `HOST:PORT` addresses.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use futures::future::BoxFuture;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;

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

/// A client's certificate, which an authority for clients has signed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Certificate {
    /// Its DNS names, URIs and e-mail addresses, and then its common name, unless an authority is limited in names.
    pub names: Vec<String>,
    /// The first end in its chain, in seconds since 1970.
    pub expires_at: i64,
}

/// A connection after its handshake.
pub struct Greeted {
    /// What is read and written from now on.
    pub connection: Box<dyn Connection>,
    /// What the other end is.
    pub peer: Peer,
    /// Only a client has one, and only if it has chosen to show it.
    pub certificate: Option<Arc<Certificate>>,
}

/// Whose connections the process can afford, under its limit on open files.
///
/// A node that cannot open a file cannot store anything, so connections must never take the last descriptors. The
/// kernel always hands out the lowest one that is free. Closing every connection that is given one of the highest
/// therefore keeps those for files, across all ports and roles of the process and without any counting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    /// Descriptors are plentiful.
    ForAnyone,
    /// They are short, and the cluster must still be able to talk to itself.
    ForNodes,
    /// What is left is for files, and for the connections that this process makes.
    ForNobody,
}

impl Room {
    /// A quarter of the descriptors is kept for files, but no more than this, and half as many again for nodes.
    const MOST_FOR_FILES: u64 = 1_024;

    fn at(descriptor: u64, limit: u64) -> Self {
        let for_files = (limit / 4).min(Self::MOST_FOR_FILES);
        match limit.saturating_sub(descriptor) {
            left if left <= for_files => Self::ForNobody,
            left if left <= for_files + for_files / 2 => Self::ForNodes,
            _ => Self::ForAnyone,
        }
    }
}

/// A connection that has been accepted. Its handshake is apart, so that a slow one holds up no other.
pub struct Arrival {
    /// Where it comes from.
    pub from: IpAddr,
    /// How short of descriptors the process was when it came.
    pub room: Room,
    /// It has no deadline of its own.
    pub handshake: BoxFuture<'static, io::Result<Greeted>>,
}

impl Arrival {
    /// One that needs no handshake to be taken for a `peer`.
    pub fn plain(connection: Box<dyn Connection>, from: IpAddr, peer: Peer) -> Self {
        let handshake = Box::pin(async move { Ok(Greeted { connection, peer, certificate: None }) });
        Self { from: from.to_canonical(), room: Room::ForAnyone, handshake }
    }
}

/// A bound port.
pub trait Listener: Send + Sync + 'static {
    /// Waits for the next connection. Safe to cancel.
    fn accept(&self) -> BoxFuture<'_, io::Result<Arrival>>;

    /// The bound address, with the real port if port 0 was asked for.
    fn address(&self) -> SocketAddr;

    /// With TLS, when the first of the port's certificates expires, in seconds since 1970.
    fn certificate_expiry(&self) -> Option<watch::Receiver<i64>> {
        None
    }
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
            let mut bound = Err(io::Error::new(io::ErrorKind::InvalidInput, "the name has no address"));
            for address in tokio::net::lookup_host(address).await? {
                bound = bound.or_else(|_| bind(address));
            }
            let socket: TcpListener = bound?;
            Ok(Box::new(BoundPort { address: socket.local_addr()?, socket }) as _)
        })
    }

    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Connection>>> {
        Box::pin(async move { without_delay(TcpStream::connect(address).await?) })
    }
}

/// After a broker's death all its clients come at once. The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;

/// `[::]` stands for every address of the machine, also if its kernel has no IPv6.
fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() } {
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => return bind((Ipv4Addr::UNSPECIFIED, address.port()).into()),
        socket => socket?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

struct BoundPort {
    socket: TcpListener,
    address: SocketAddr,
}

impl Listener for BoundPort {
    fn accept(&self) -> BoxFuture<'_, io::Result<Arrival>> {
        Box::pin(async move {
            let (stream, from) = self.socket.accept().await?;
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            let room = Room::at(stream.as_raw_fd().unsigned_abs().into(), limit);
            Ok(Arrival { room, ..Arrival::plain(without_delay(stream)?, from.ip(), Peer::Unverified) })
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Nobody accepts, so a connection past the backlog would wait for ever.
    #[tokio::test]
    async fn a_port_holds_hundreds_of_connections_that_come_at_once() {
        let listener = TcpNetwork.listen("127.0.0.1:0").await.unwrap();
        let address = listener.address().to_string();
        let all = futures::future::try_join_all((0..400).map(|_| TcpNetwork.connect(&address)));
        assert_eq!(tokio::time::timeout(std::time::Duration::from_secs(60), all).await.unwrap().unwrap().len(), 400);
    }
}
