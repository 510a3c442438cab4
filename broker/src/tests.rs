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
use tidelog_proto::{Acks, Message, Release, SettingsChange, Submission};
use tidelog_test_disk::MemoryDisk;

use crate::{Access, BrokerConfig, run};

async fn start() -> (Arc<Engine>, [Task; 3]) {
    let env = Env { disk: Arc::new(MemoryDisk::new(0)), ..Env::real() };
    let lifecycles = [Lifecycle::default(), Lifecycle::default()];
    let listener = env.network.listen("127.0.0.1:0").await.unwrap();
    let address = listener.address().to_string();
    let config = MetadataConfig {
        read_only: None,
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
        identity_provider: None,
        metadata: vec![address],
        advertise: listener.address().to_string(),
        advertise_client: listener.address().to_string(),
        zone: String::new(),
        default_replicas: 1,
        default_partitions: 1,
        keep_deleted: crate::DEFAULT_KEEP_DELETED,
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
    let server = server.known_as(&engine.config.advertise);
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
        let publish =
            Publish { topic: "t".into(), submission, acks: Acks::Majority, producer: None, zone: String::new() };
        services.publishing.prepare(caller, publish).await.unwrap().store(None).await.unwrap();
    };
    let (groups, topic) = (&services.share_groups, services.catalogs.current().topic_named("t").unwrap().clone());
    let holder = groups.holder("m");
    let source = async |partition| {
        groups.source(caller, ("s", &topic), services.node, [partition].into()).await.unwrap().unwrap()
    };
    let (first, second) = (source(0).await, source(1).await);
    let take = async |source| -> Vec<_> {
        let deliveries = holder.take(source, (10, 1 << 20), true).await.unwrap().deliveries;
        deliveries.iter().map(|it| (it.receipt[..3].to_owned(), it.attempt)).collect()
    };

    publish(0, "first").await;
    assert_eq!((holder.has_offer(&second, Duration::ZERO).await, take(&second).await), (Ok(false), vec![]));
    let waiting = async { while !holder.has_offer(&second, Duration::MAX).await.unwrap() {} };
    tokio::join!(waiting, publish(1, "second"));
    assert_eq!([take(&second).await, take(&second).await], [vec![("1-0".to_owned(), 1)], vec![]]);

    holder.give_back(|_, _| true).await;
    assert_eq!(take(&second).await, [("1-0".to_owned(), 2)]);
    let ack = v1::Settlement { action: v1::Action::Ack.into(), ..Default::default() };
    let stale = holder.settle(caller, ("s", &topic), ack, [(0, vec![0]), (1, vec![0])].into()).await;
    assert_eq!((stale, take(&first).await), (Ok([0].into()), vec![("0-0".to_owned(), 1)]));
    let request = v1::GetSubscriptionRequest { topic: "t".into(), name: "s".into(), with_workers: false };
    let counts = services.subscriptions.describe(caller, request).await.unwrap().counts.unwrap();
    assert_eq!((counts.acked, counts.in_flight, counts.backlog), (1, 1, 1));
}
