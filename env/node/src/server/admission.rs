//! Which connections a node takes: so many in all, and so many from one address. Other nodes get in regardless,
//! unless the process is about to run out of file descriptors.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tidelog_env::network::{Arrival, Certificate, Connection, Greeted, Listener, Peer, Room};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// How many connections past each limit may still try to show that they are a node's, or a health check.
const HANDSHAKES_PAST_LIMIT: usize = 256;
const HANDSHAKES_PAST_ADDRESS_LIMIT: usize = 16;

/// A failed accept, for example for lack of file descriptors, would otherwise be retried in a busy loop.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// The least time between two warnings that descriptors are short.
const WARNING_GAP: Duration = Duration::from_secs(60);

/// Who is expected on a port, and so what a caller is taken for where there is no TLS to tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Callers {
    Nodes,
    Clients,
}

/// What clients may hold of a node, over all its ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Open connections.
    pub connections: usize,
    /// Those from one IP address.
    pub connections_per_address: usize,
    /// How long a connection may go without a call.
    pub idle_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        // Kafka's clients expect ten minutes, and close theirs a little sooner.
        Self { connections: 16_384, connections_per_address: 4_096, idle_timeout: Duration::from_secs(600) }
    }
}

/// The other end of a connection. Each HTTP request has it among its extensions.
#[derive(Clone, Debug)]
pub struct Remote {
    /// Where it connects from.
    pub address: IpAddr,
    /// What it has shown.
    pub peer: Peer,
    /// A client's, if it has shown one.
    pub certificate: Option<Arc<Certificate>>,
}

/// Counts a node's connections. Cheap to clone.
#[derive(Clone)]
pub struct Admission(Arc<Inner>);

struct Inner {
    callers: Callers,
    warned_at: Mutex<Option<Instant>>,
    limits: Limits,
    counts: Mutex<Counts>,
    open: Gauge,
    cut: Family<[(&'static str, &'static str); 1], Counter>,
}

#[derive(Default)]
struct Counts {
    total: usize,
    by_address: BTreeMap<IpAddr, usize>,
}

impl Admission {
    pub(super) fn new(callers: Callers, limits: Limits, registry: &mut Registry) -> Self {
        let inner = Inner {
            callers,
            warned_at: Mutex::default(),
            limits,
            counts: Mutex::default(),
            open: Gauge::default(),
            cut: Family::default(),
        };
        registry.register("connections", "Open connections that count against the limit", inner.open.clone());
        registry.register("cut_connections", "Connections that this node has refused or closed", inner.cut.clone());
        Self(Arc::new(inner))
    }

    /// What it holds clients to.
    pub fn limits(&self) -> Limits {
        self.0.limits
    }

    /// Counts a connection that was closed for `reason`.
    pub fn count_cut(&self, reason: &'static str) {
        self.0.cut.get_or_create(&[("reason", reason)]).inc();
    }

    /// Runs `converse` in a task of `tasks` for each connection that is admitted. One that is just past a limit goes to
    /// `turn_away`, which must be brief. Safe to cancel.
    pub async fn accept_all<
        Talk: Future<Output = ()> + Send + 'static,
        Parting: Future<Output = ()> + Send + 'static,
    >(
        &self,
        listener: &dyn Listener,
        tasks: &mut JoinSet<()>,
        converse: impl Fn(Box<dyn Connection>, Remote) -> Talk + Clone + Send + 'static,
        turn_away: impl Fn(Box<dyn Connection>) -> Parting + Clone + Send + 'static,
    ) -> std::convert::Infallible {
        loop {
            tokio::select! {
                Some(_) = tasks.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok(Arrival { room: Room::ForNobody, .. }) => self.count_lack_of_files(),
                    Ok(arrival) => if let Some(place) = self.place(arrival.from) {
                        tasks.spawn(place.serve(arrival, converse.clone(), turn_away.clone()));
                    },
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                },
            }
        }
    }

    fn count_lack_of_files(&self) {
        self.count_cut("open_files");
        let mut warned_at = self.0.warned_at.lock();
        if warned_at.is_none_or(|at| at.elapsed() >= WARNING_GAP) {
            *warned_at = Some(Instant::now());
            tracing::warn!("refusing connections: the process is near its limit on open files; raise `ulimit -n`");
        }
    }

    fn is_from_node(&self, peer: Peer) -> bool {
        peer == Peer::Node || (peer == Peer::Unverified && self.0.callers == Callers::Nodes)
    }

    fn place(&self, address: IpAddr) -> Option<Place> {
        let (Limits { connections, connections_per_address, .. }, mut counts) = (self.0.limits, self.0.counts.lock());
        let (total, own) = (counts.total, counts.by_address.get(&address).copied().unwrap_or(0));
        if total.saturating_sub(HANDSHAKES_PAST_LIMIT) >= connections
            || own.saturating_sub(HANDSHAKES_PAST_ADDRESS_LIMIT) >= connections_per_address
        {
            self.count_cut("limit");
            return None;
        }
        counts.total += 1;
        counts.by_address.insert(address, own + 1);
        self.0.open.inc();
        let is_for_nodes = total >= connections || own >= connections_per_address;
        Some(Place { admission: self.clone(), address, is_for_nodes })
    }
}

/// One connection's place in the counts, until this is dropped.
struct Place {
    admission: Admission,
    address: IpAddr,
    is_for_nodes: bool,
}

impl Place {
    async fn serve<Talk: Future<Output = ()>, Parting: Future<Output = ()>>(
        self,
        Arrival { from, room, handshake }: Arrival,
        converse: impl Fn(Box<dyn Connection>, Remote) -> Talk,
        turn_away: impl Fn(Box<dyn Connection>) -> Parting,
    ) {
        let shaken = timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or_else(|late| Err(late.into()));
        let Greeted { connection, peer, certificate } = match shaken {
            Ok(Greeted { connection, peer, .. }) if self.is_for_nodes && peer != Peer::Node => {
                self.admission.count_cut("limit");
                return turn_away(connection).await;
            }
            Ok(Greeted { connection, peer, .. }) if room != Room::ForAnyone && !self.admission.is_from_node(peer) => {
                self.admission.count_lack_of_files();
                return turn_away(connection).await;
            }
            Ok(shaken) => shaken,
            Err(error) => {
                tracing::debug!(%error, %from, "a handshake failed");
                return self.admission.count_cut("handshake");
            }
        };
        let _held_by_clients = (peer != Peer::Node).then_some(self);
        converse(connection, Remote { address: from, peer, certificate }).await;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut counts = self.admission.0.counts.lock();
        counts.total -= 1;
        if let Some(own @ 2..) = counts.by_address.remove(&self.address) {
            counts.by_address.insert(self.address, own - 1);
        }
        self.admission.0.open.dec();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_cannot_take_every_place_and_a_closed_connection_frees_its_own() {
        let limits = Limits { connections: 100, connections_per_address: 2, ..Limits::default() };
        let admission = Admission::new(Callers::Clients, limits, &mut Registry::default());
        let [greedy, other] = [[10, 0, 0, 1], [10, 0, 0, 2]].map(IpAddr::from);
        let places: Vec<_> = (0..1_000).filter_map(|_| admission.place(greedy)).collect();
        assert_eq!(places.iter().filter(|place| !place.is_for_nodes).count(), 2);
        assert_eq!(places.len(), 2 + HANDSHAKES_PAST_ADDRESS_LIMIT);
        assert!(!admission.place(other).unwrap().is_for_nodes);
        drop(places);
        assert!(admission.0.counts.lock().by_address.is_empty());
    }
}
