//! A broker's life: listen, join the cluster, serve, hand over, stop.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::registry::Registry;
use tidelog_broker_doors::Uploads;
use tidelog_broker_engine::Engine;
use tidelog_env::Env;
use tidelog_env::network::Listener;
use tidelog_env::rpc::{BadAddress, check_address};
use tidelog_metadata::{Catalog, Command, MetadataClient, Node, NodeRole, Registration, Report, StoreLink};
use tidelog_node::bucket::BucketError;
use tidelog_node::lifecycle::Lifecycle;
use tidelog_node::server::{Admission, Server};
use tidelog_proto::{NodeId, Release};
use tokio::sync::watch;

use crate::{BrokerConfig, KafkaPort, port};

/// How long a stopping broker waits for its partitions to move. After that they are taken over as from a dead one.
const HAND_OVER_PATIENCE: Duration = Duration::from_secs(10);

/// Why a broker could not start, or has stopped.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum BrokerError {
    #[error(transparent)]
    Address(#[from] BadAddress),
    #[error(transparent)]
    Bucket(#[from] BucketError),
    #[error("cannot start the heartbeat thread")]
    Heartbeat(#[source] io::Error),
    #[error(transparent)]
    Superseded(tidelog_proto::Error),
}

/// Runs a broker until `lifecycle` stops it. Dropping the future is a crash.
pub async fn run(
    env: Env,
    config: BrokerConfig,
    listener: Box<dyn Listener>,
    kafka: Option<KafkaPort>,
    schemas: Option<Arc<tidelog_schemas::Registry>>,
    lifecycle: Lifecycle,
) -> Result<(), BrokerError> {
    let kafka_address = kafka.as_ref().map(|port| &port.advertise);
    [&config.advertise, &config.advertise_client]
        .into_iter()
        .chain(kafka_address)
        .try_for_each(|address| check_address(address))?;
    let mut registry = Registry::default();
    let (engine, uploads) = (Engine::new(env, config, &mut registry), Uploads::default());
    let surveyed = engine.clone();
    let refresh = move || {
        let engine = surveyed.clone();
        async move { engine.refresh_metrics().await }
    };
    let server = Server::for_clients(&lifecycle, engine.config.limits, registry, refresh).finishing(&engine.publishes);
    let server = port::add(server.known_as(&engine.config.advertise), &engine, &uploads, schemas);
    let shared = (uploads, server.admission().clone());

    // What `take_part` leaves running is kept until the server has closed, so that calls under way can finish.
    let mut membership = Ok(None);
    server.serve(listener, async { membership = take_part(&engine, kafka, shared, &lifecycle).await }).await;
    membership.map(drop)
}

pub(crate) async fn take_part(
    engine: &Arc<Engine>,
    kafka: Option<KafkaPort>,
    shared: (Uploads, Admission),
    lifecycle: &Lifecycle,
) -> Result<Option<impl Sized + use<>>, BrokerError> {
    let (env, config) = (&engine.env, &engine.config);
    let metadata = tokio::select! {
        connected = MetadataClient::connect(env, &config.metadata) => connected?,
        () = lifecycle.stopping() => return Ok(None),
    };
    tokio::select! {
        () = metadata.until_reached(&config.advertise) => {}
        () = lifecycle.stopping() => return Ok(None),
    }
    let id = NodeId(env.random.next_u64());
    let (link, attaching) = StoreLink::start(config.store.clone(), &metadata).await?;
    let (services, tasks) = engine.connect(id, &metadata, link.clone());
    let registration = Registration {
        id,
        role: NodeRole::Broker,
        address: config.advertise.clone(),
        client_address: config.advertise_client.clone(),
        kafka_address: kafka.as_ref().map(|port| port.advertise.clone()).unwrap_or_default(),
        zone: config.zone.clone(),
        release: Release::current(),
    };
    let (no_report, reports) = watch::channel(Report::default());
    let registered = metadata.register(registration, reports).map_err(BrokerError::Heartbeat)?;

    tokio::select! {
        () = until(&metadata, |catalog| catalog.node(id).is_some_and(|node| node.up)) => lifecycle.set_ready(true),
        why = link.until_superseded(&metadata) => return Err(BrokerError::Superseded(why)),
        () = lifecycle.stopping() => return Ok(None),
    }
    // Not before now: a Kafka client takes the first list of brokers that it gets for the whole cluster.
    let kafka =
        kafka.map(|port| tidelog_env::spawn(tidelog_broker_kafka::serve(port, engine.clone(), services, shared)));
    tokio::select! {
        biased;
        () = lifecycle.stopping() => {}
        why = link.until_superseded(&metadata) => return Err(BrokerError::Superseded(why)),
    }
    lifecycle.set_ready(false);
    if tokio::time::timeout(HAND_OVER_PATIENCE, hand_over(&metadata, id)).await.is_err() {
        tracing::warn!("stopping before every partition has been handed over");
    }
    Ok(Some((tasks, registered, no_report, attaching, kafka)))
}

/// Has the metadata service name a successor for each of this broker's partitions, and waits until all have moved.
async fn hand_over(metadata: &MetadataClient, id: NodeId) {
    let done = |catalog: &Catalog| {
        let has_heir = catalog.nodes(NodeRole::Broker).filter(|node| node.id != id).any(Node::takes_work);
        !has_heir || catalog.share(id).owned == 0
    };
    if !done(&metadata.catalog()) {
        match metadata.propose(Command::SetLeaving { node: id, leaving: true }).await {
            Ok(_) => until(metadata, done).await,
            Err(error) => tracing::warn!(%error, "cannot hand partitions over"),
        }
    }
}

async fn until(metadata: &MetadataClient, condition: impl Fn(&Catalog) -> bool) {
    // The client holds the sender, so the channel cannot close.
    drop(metadata.watch().wait_for(|catalog| condition(catalog)).await);
}
