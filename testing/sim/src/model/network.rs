//! A network inside one process, on which nothing takes time or gets lost.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tidelog_env::network::{Arrival, Connection, Listener, Network, Peer};
use tokio::sync::mpsc;

use crate::seams::OUTSIDERS;

const BUFFER_BYTES: usize = 1 << 20;

/// The ports that are bound, by address. Clones share them.
#[derive(Clone, Default)]
pub(super) struct Loopback(Arc<Mutex<BTreeMap<String, Entrance>>>);

/// The way to a listener, and whom it takes those for who come that way.
type Entrance = (mpsc::UnboundedSender<Arrival>, Peer);

impl Network for Loopback {
    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(async move {
            let parsed = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
            let (host, port): (_, u16) = parsed.ok_or(io::ErrorKind::InvalidInput)?;
            let (sender, arrivals) = mpsc::unbounded_channel();
            for (port, peer) in [(port, Peer::Node), (port + OUTSIDERS, Peer::Client)] {
                self.0.lock().insert(format!("{host}:{port}"), (sender.clone(), peer));
            }
            Ok(Box::new(Port { port, arrivals: arrivals.into() }) as _)
        })
    }

    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Connection>>> {
        Box::pin(async move {
            let (port, peer) = self.0.lock().get(address).cloned().ok_or(io::ErrorKind::ConnectionRefused)?;
            let (near, far) = tokio::io::duplex(BUFFER_BYTES);
            let arrival = Arrival::plain(Box::new(far), Ipv4Addr::LOCALHOST.into(), peer);
            port.send(arrival).map_err(|_| io::ErrorKind::ConnectionRefused)?;
            Ok(Box::new(near) as _)
        })
    }
}

struct Port {
    port: u16,
    arrivals: tokio::sync::Mutex<mpsc::UnboundedReceiver<Arrival>>,
}

impl Listener for Port {
    fn accept(&self) -> BoxFuture<'_, io::Result<Arrival>> {
        Box::pin(async { self.arrivals.lock().await.recv().await.ok_or(io::ErrorKind::NotConnected.into()) })
    }

    fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.port).into()
    }
}
