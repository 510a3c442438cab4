//! Tidelog's seams, filled with turmoil's network and time.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::future::BoxFuture;
use tidelog_env::clock::Clock;
use tidelog_env::network::{Arrival, Connection, Listener, Network, Peer};
use tidelog_env::scheduler::Scheduler;
use tidelog_env::{Env, Job};
use tidelog_test_disk::MemoryDisk;
use turmoil::net::{TcpListener, TcpStream};

use crate::dice::Dice;

/// Each port takes its callers for nodes, as if they had shown a certificate. The port this much higher leads to the same
/// listener, and takes them for outsiders.
pub(crate) const OUTSIDERS: u16 = 1;

pub(crate) fn env(disk: &MemoryDisk, clock: &Arc<SkewedClock>, dice: Dice) -> Env {
    Env {
        network: Arc::new(SimulatedNetwork),
        disk: Arc::new(disk.clone()),
        clock: clock.clone(),
        random: Arc::new(dice),
        scheduler: Arc::new(OneThread),
    }
}

/// Simulated time, off by an amount that can jump.
#[derive(Default)]
pub(crate) struct SkewedClock {
    skew_millis: AtomicI64,
}

impl SkewedClock {
    pub(crate) fn set_skew(&self, millis: i64) {
        self.skew_millis.store(millis, Ordering::Relaxed);
    }
}

impl Clock for SkewedClock {
    fn now(&self) -> SystemTime {
        const START_MILLIS: u64 = 1_800_000_000_000;
        let start = START_MILLIS.saturating_add_signed(self.skew_millis.load(Ordering::Relaxed));
        UNIX_EPOCH + Duration::from_millis(start) + turmoil::sim_elapsed().unwrap_or_default()
    }
}

/// How names are looked up, by all hosts alike.
#[derive(Default)]
pub(crate) struct Resolver {
    /// What each connection waits before it is made. It stands for a TLS handshake too.
    pub(crate) delay: Duration,
    /// The hosts whose names lead to an address at which nothing answers.
    pub(crate) stale: BTreeSet<String>,
}

thread_local! {
    pub(crate) static RESOLVER: RefCell<Resolver> = RefCell::default();
}

struct SimulatedNetwork;

impl Network for SimulatedNetwork {
    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(async move {
            let port = address.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
            let port: u16 = port.ok_or(io::ErrorKind::InvalidInput)?;
            let bind = |port| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port));
            Ok(Box::new(Port { nodes: bind(port).await?, outsiders: bind(port + OUTSIDERS).await? }) as _)
        })
    }

    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Connection>>> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let (delay, is_stale) = RESOLVER.with_borrow(|it| (it.delay, it.stale.contains(host)));
        Box::pin(async move {
            if is_stale {
                return std::future::pending().await;
            }
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            Ok(Box::new(TcpStream::connect(address).await?) as _)
        })
    }
}

struct Port {
    nodes: TcpListener,
    outsiders: TcpListener,
}

impl Listener for Port {
    fn accept(&self) -> BoxFuture<'_, io::Result<Arrival>> {
        Box::pin(async move {
            let ((stream, from), peer) = tokio::select! {
                biased;
                accepted = self.nodes.accept() => (accepted?, Peer::Node),
                accepted = self.outsiders.accept() => (accepted?, Peer::Client),
            };
            Ok(Arrival::plain(Box::new(stream), from.ip(), peer))
        })
    }

    fn address(&self) -> SocketAddr {
        self.nodes.local_addr().expect("it is bound")
    }
}

struct OneThread;

impl Scheduler for OneThread {
    fn isolate(&self, _: &str, task: BoxFuture<'static, ()>) -> io::Result<()> {
        tokio::spawn(task);
        Ok(())
    }

    fn compute(&self, job: Job) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            tokio::task::yield_now().await;
            job();
        })
    }
}
