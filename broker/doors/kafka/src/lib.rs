//! The Kafka door: Kafka's wire protocol, on a port of its own.
//!
//! After any [`login`], a [`connection`] reads [`frame`]s, and a frame becomes a [`request`] by [`bounded`] decoding.
//! One module answers each kind of request, from a [`view`] of the catalog and through a service or the
//! [`groups`]. Whatever a client can make the door hold is drawn from a pool of [`memory`].

mod admin;
mod answer;
mod bounded;
mod brokers;
mod configs;
mod connection;
mod culprits;
mod fetch;
mod frame;
#[doc(hidden)]
pub mod fuzzing;
mod groups;
mod login;
mod memory;
mod metadata;
mod offsets;
mod operations;
mod pattern;
mod pieces;
mod produce;
mod refusal;
mod request;
mod topics;
mod transactions;
mod view;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::protocol::StrBytes;
use tidelog_env::network::Listener;
use tidelog_node::server::Admission;
use tidelog_proto::limits;
use tokio::task::JoinSet;

use self::brokers::KafkaId;
use self::groups::assigned::{self, Roll};
use self::groups::coordinator::{self, Coordinator};
use self::groups::share;
use self::memory::Pools;
use tidelog_broker_doors::Uploads;
use tidelog_broker_engine::Engine;
use tidelog_broker_engine::access::Caller;
use tidelog_broker_engine::services::Services;

/// A broker's port for Kafka clients.
pub struct KafkaPort {
    /// The bound port.
    pub listener: Box<dyn Listener>,
    /// Where clients reach it.
    pub advertise: String,
}

/// What all connections share, as one caller sees it. Cheap to clone.
#[derive(Clone)]
struct Door {
    caller: Caller,
    engine: Arc<Engine>,
    services: Arc<Services>,
    id: KafkaId,
    uploads: Uploads,
    pools: Arc<Pools>,
    coordinator: Coordinator,
    roll: Arc<Roll>,
    share_members: Arc<share::Members>,
    share_sessions: Arc<share::Sessions>,
    admission: Admission,
}

/// Who has sent a request, for people.
struct Client {
    id: Bytes,
    address: IpAddr,
}

impl Client {
    fn label(&self) -> String {
        String::from_utf8_lossy(&self.id[..self.id.len().min(limits::LABEL_BYTES)]).replace(char::is_control, " ")
    }

    /// As Kafka writes it.
    fn host(&self) -> String {
        format!("/{}", self.address)
    }
}

/// Serves a broker that the catalog lists. Dropping the future cuts every connection.
pub async fn serve(
    port: KafkaPort,
    engine: Arc<Engine>,
    services: Arc<Services>,
    (uploads, admission): (Uploads, Admission),
) {
    let (id, caller) = (KafkaId::of(&port.advertise), engine.authenticator.itself());
    let (coordinator, inbox) = Coordinator::new();
    let (pools, roll, share_members, share_sessions) = Default::default();
    let door = Door {
        caller,
        engine,
        services,
        id,
        uploads,
        pools,
        coordinator,
        roll,
        share_members,
        share_sessions,
        admission,
    };
    let _expiring = tidelog_env::spawn(assigned::expire_silent(door.clone()));
    let _coordinating = tidelog_env::spawn(coordinator::run(Arc::new(door.clone()), inbox));
    let admission = door.admission.clone();
    let converse = move |stream, remote| connection::converse(door.clone(), stream, remote);
    match admission.accept_all(&*port.listener, &mut JoinSet::new(), converse, |_| std::future::ready(())).await {}
}

/// A string, or one of the protocol's names for one.
fn text<T: From<StrBytes>>(text: impl ToString) -> T {
    StrBytes::from_string(text.to_string()).into()
}

/// A duration in a request. Negative means none.
fn millis(millis: i32) -> Duration {
    Duration::from_millis(millis.try_into().unwrap_or(0))
}
