//! The services without a door, beside a bookie and a metadata node in this process.

use std::sync::Arc;
use std::time::Duration;

use bookkeeper_lite::bookie::{self, BookieConfig};
use prometheus_client::registry::Registry;
use tidelog_broker_engine::Engine;
use tidelog_broker_engine::services::publishing::Publish;
use tidelog_env::{Env, Task};
use tidelog_metadata::MetadataConfig;
use tidelog_node::bucket::NoCache;
use tidelog_node::lifecycle::Lifecycle;
use tidelog_node::server::Server;
use tidelog_proto::wire::v1;
use tidelog_proto::{Acks, ErrorCode, Message, Release, SettingsChange, StoredMessage, Submission, duration_to_wire};
use tidelog_test_disk::MemoryDisk;

use crate::{Access, BrokerConfig, run};

async fn start() -> (Arc<Engine>, [Task; 3]) {
    let env = Env { disk: Arc::new(MemoryDisk::new(0)), ..Env::real() };
    let lifecycles = [Lifecycle::default(), Lifecycle::default()];
    let listener = env.network.listen("127.0.0.1:0").await.unwrap();
    let address = listener.address().to_string();
    let config = MetadataConfig {
        release: Release::current(),
        id: 1,
        peers: [(1, address.clone())].into(),
        data_dir: "/metadata".into(),
        join: false,
        store: Default::default(),
    };
    let metadata = tidelog_metadata::run(env.clone(), config, listener, Lifecycle::default());

    let listener = env.network.listen("127.0.0.1:0").await.unwrap();
    let config = BookieConfig {
        store: Default::default(),
        metadata: vec![address.clone()],
        advertise: listener.address().to_string(),
        zone: String::new(),
        data_dir: "/bookie".into(),
        max_disk_bytes: None,
        shared_dir: None,
        extent_bytes: 64 << 10,
        repair_bytes_per_second: bookie::DEFAULT_REPAIR_BYTES_PER_SECOND,
    };
    let bookie = bookie::run(env.clone(), config, listener, lifecycles[0].clone());

    let listener = env.network.listen("127.0.0.1:0").await.unwrap();
    let config = BrokerConfig {
        signing_key: None,
        metadata: vec![address],
        advertise: listener.address().to_string(),
        advertise_client: listener.address().to_string(),
        zone: String::new(),
        default_replicas: 1,
        default_partitions: 1,
        create_topics: false,
        tail_cache_bytes: 0,
        remembered_ids: 0,
        store: Default::default(),
        cache: Arc::new(NoCache),
        access: Access::Open,
        limits: Default::default(),
    };
    let (engine, lifecycle) = (Engine::new(env, config, &mut Registry::default()), lifecycles[1].clone());
    let server = Server::for_clients(&lifecycle, engine.config.limits, Registry::default(), || async {});
    let (shared, joining) = ((Default::default(), server.admission().clone()), engine.clone());
    let broker = async move { run::take_part(&joining, None, shared, &lifecycle).await.map(drop).unwrap() };
    let tasks = [
        tidelog_env::spawn(async { metadata.await.unwrap() }),
        tidelog_env::spawn(async { bookie.await.unwrap() }),
        tidelog_env::spawn(server.serve(listener, broker)),
    ];
    while !lifecycles.iter().all(Lifecycle::is_ready) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    (engine, tasks)
}

#[tokio::test]
async fn messages_are_acquired_and_settled_in_one_partition_whatever_the_others_have() {
    let (engine, _tasks) = start().await;
    let (services, caller) = (engine.services().unwrap(), &engine.authenticator.itself());
    let settings = SettingsChange { partitions: Some(2), ..SettingsChange::default() };
    services.topics.create(caller, "t", settings).await.unwrap();
    services.subscriptions.create(caller, ("t", "s"), Default::default()).await.unwrap();
    let publish = async |partition, body: &'static str| {
        let mut submission = Submission::default();
        submission.push(Message::new(body), Some(partition)).unwrap();
        let publish = Publish { topic: "t".into(), submission, acks: Acks::Majority, producer: None };
        services.publishing.prepare(caller, publish).await.unwrap().store(None).await.unwrap();
    };
    let acquire = async |partition, seconds| {
        let (topic, subscription, wait) =
            ("t".into(), "s".into(), Some(duration_to_wire(Duration::from_secs(seconds))));
        let request = v1::ReceiveRequest { topic, subscription, wait, ..Default::default() };
        services.subscriptions.acquire(caller, request, partition).await
    };
    let bodies = |deliveries: &[v1::Delivery]| -> Vec<_> {
        deliveries.iter().map(|it| StoredMessage::from(it.message.clone().unwrap()).message.body.unwrap()).collect()
    };
    let settle = async |action: v1::Action, deliveries: &[v1::Delivery]| {
        let receipts = deliveries.iter().map(|it| it.receipt.clone()).collect();
        let settlement = v1::Settlement { action: action.into(), receipts, ..Default::default() };
        services.subscriptions.settle(caller, ("t", "s"), settlement).await.unwrap()
    };

    publish(0, "first").await;
    assert_eq!(acquire(1, 0).await.unwrap(), []);
    let (awaited, ()) = tokio::join!(acquire(1, 30), publish(1, "second"));
    let awaited = awaited.unwrap();
    assert_eq!(bodies(&awaited), ["second"]);
    assert_eq!(acquire(1, 0).await.unwrap(), []);

    assert_eq!(settle(v1::Action::Release, &awaited).await, [""; 0]);
    let again = acquire(1, 0).await.unwrap();
    assert_eq!(bodies(&again), ["second"]);
    assert_eq!(settle(v1::Action::Ack, &again).await, [""; 0]);
    assert_eq!(bodies(&acquire(0, 0).await.unwrap()), ["first"]);
    assert_eq!(acquire(2, 0).await.unwrap_err().code, ErrorCode::PartitionNotFound);
    let counts = services.subscriptions.describe(caller, "t", "s").await.unwrap().counts.unwrap();
    assert_eq!((counts.acked, counts.in_flight, counts.backlog), (1, 1, 1));
}
