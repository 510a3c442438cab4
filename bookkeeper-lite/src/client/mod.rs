//! One node's connections to the bookies.
//!
//! Each bookie gets two: one for the stream of appends, and one for fences and reads, so that a large read never
//! stands in front of a confirmation.

mod batched;
mod fence;
mod link;
mod read;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tidelog_env::{Env, rpc};
use tidelog_metadata::{MetadataClient, Node};
use tidelog_proto::entry::Entry;
use tidelog_proto::wire::bookie::v1 as wire;
use tidelog_proto::wire::bookie::v1::bookie_client::BookieClient;
use tidelog_proto::{NodeId, limits};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tonic::transport::Channel;

use self::batched::Batched;
pub(crate) use self::fence::FenceAnswer;
use self::link::Link;
pub(crate) use self::link::{Ack, AckSender, Origin, Stored};
pub use self::read::{ReadError, ReadFrom, ReadLimits};
use crate::placement::{self, Need, Placement, PlacementError};

const FENCES_PER_CALL: usize = 16_384;

/// Each may take a look into an index on disk.
const HEADER_READS_PER_CALL: usize = 1024;

/// Copies share the links with live writes, and must leave them room.
const COPY_BYTES: usize = 16 << 20;

/// A node's zone, and its traffic with the bookies of others.
#[derive(Clone, Default)]
pub struct Zone {
    /// Empty where there are no zones.
    pub name: Arc<str>,
    /// The entries that it has sent them.
    pub written_bytes: Counter,
    /// The entries that it has read from them.
    pub read_bytes: Counter,
}

/// Reaches bookies by id. Cheap to clone.
#[derive(Clone)]
pub struct Bookies {
    env: Env,
    metadata: MetadataClient,
    zone: Zone,
    peers: Arc<Mutex<BTreeMap<NodeId, Arc<Peer>>>>,
    /// The bytes of recovery's copies that are under way.
    pub(crate) copy_bytes: Arc<Semaphore>,
}

impl Bookies {
    /// Connects to each bookie of the catalog when it is first needed.
    pub fn new(env: &Env, metadata: &MetadataClient, zone: Zone) -> Self {
        Self {
            zone,
            env: env.clone(),
            metadata: metadata.clone(),
            peers: Arc::default(),
            copy_bytes: Arc::new(Semaphore::new(COPY_BYTES)),
        }
    }

    pub(crate) fn metadata(&self) -> &MetadataClient {
        &self.metadata
    }

    /// Sends an entry. Exactly one [`Ack`] follows, in the order sent unless it is a failure.
    pub(crate) fn append(&self, bookie: NodeId, entry: Entry, origin: Origin, acks: &AckSender) {
        match self.peer(bookie) {
            Some(peer) => {
                if peer.is_far {
                    self.zone.written_bytes.inc_by(entry.size_bytes() as u64);
                }
                peer.link.get_or_init(|| Link::open(&self.env, &peer.endpoint)).send(entry, origin, acks);
            }
            None => Ack::send(acks, bookie, &entry, Stored::Unknown),
        }
    }

    /// Chooses the bookies of a new segment.
    pub(crate) fn place(&self, need: Need<'_>) -> Result<Placement, PlacementError> {
        placement::place(&self.metadata.catalog(), need, |bookie| self.is_reachable(bookie), &*self.env.random)
    }

    /// Whether the catalog and our own experience both speak for sending the bookie new entries.
    pub(crate) fn is_healthy(&self, bookie: NodeId) -> bool {
        self.metadata.catalog().node(bookie).is_some_and(Node::takes_work) && self.is_reachable(bookie)
    }

    /// A bookie that has not been tried yet counts as reachable.
    fn is_reachable(&self, bookie: NodeId) -> bool {
        self.peer(bookie).is_some_and(|peer| peer.link.get().is_none_or(Link::is_keeping_up))
    }

    fn peer(&self, bookie: NodeId) -> Option<Arc<Peer>> {
        let catalog = self.metadata.catalog();
        let node = catalog.node(bookie)?;
        let (address, is_far) = (&node.address, node.is_far_from(&self.zone.name));
        let mut peers = self.peers.lock();
        if let Some(peer) = peers.get(&bookie).filter(|peer| peer.endpoint.address == *address && peer.is_far == is_far)
        {
            return Some(peer.clone());
        }
        let target = wire::Target { cluster: catalog.counters().cluster.0, bookie: bookie.0 };
        let endpoint = Endpoint { address: address.clone(), target };
        let peer = Arc::new(Peer::new(endpoint.connect(&self.env)?, endpoint, is_far));
        peers.retain(|id, _| catalog.node(*id).is_some());
        peers.insert(bookie, peer.clone());
        Some(peer)
    }
}

struct Peer {
    endpoint: Endpoint,
    /// Whether it is in another zone.
    is_far: bool,
    channel: Channel,
    fences: Batched<wire::Fence, wire::FenceResult>,
    header_reads: Batched<wire::ReadRequest, wire::ReadHeadersResult>,
    /// Opened by the first append; a node that only reads never needs it.
    link: OnceLock<Link>,
    /// When a read last had to ask another bookie in its place.
    slow_at: Mutex<Option<Instant>>,
}

impl Peer {
    fn new(channel: Channel, endpoint: Endpoint, is_far: bool) -> Self {
        let client = BookieClient::new(channel.clone()).max_decoding_message_size(limits::FRAME_BYTES);
        let (target, fencing, reading) = (Some(endpoint.target), client.clone(), client);
        let fences = Batched::start(FENCES_PER_CALL, move |fences| {
            let mut client = fencing.clone();
            async move { Ok(client.fence(wire::FenceRequest { target, fences }).await?.into_inner().results) }
        });
        let header_reads = Batched::start(HEADER_READS_PER_CALL, move |reads| {
            let mut client = reading.clone();
            async move { Ok(client.read_headers(wire::ReadHeadersRequest { reads }).await?.into_inner().results) }
        });
        Self { endpoint, is_far, channel, fences, header_reads, link: OnceLock::new(), slow_at: Mutex::default() }
    }
}

/// Where a bookie is, and who must answer there.
#[derive(Clone)]
struct Endpoint {
    address: String,
    target: wire::Target,
}

impl Endpoint {
    /// A connection of its own, or `None` if the bookie has registered something that is no address.
    fn connect(&self, env: &Env) -> Option<Channel> {
        rpc::channel(env, &self.address).ok()
    }
}
