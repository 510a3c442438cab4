//! `tidelog demo`: kills a broker and a bookie of a temporary cluster under load, and shows what the clients saw.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rustix::process::Signal;
use tidelog_checker::{History, Load, Workload, WriterKind};
use tidelog_client::{Client, SettingsChange};
use tidelog_env::Env;
use tokio::time::{Instant, sleep};

use crate::local::{Child, LocalCluster, Plan, Role};
use crate::output::print;
use crate::process::Signals;
use crate::server::KafkaArgs;

const TOPIC: &str = "orders";
const PARTITIONS: usize = 3;

/// How long each step is watched: past the time in which the cluster notices a dead node and reacts.
const WATCH: Duration = Duration::from_millis(1500);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// How long the cluster may take to confirm again before the demo gives up on it.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) async fn run() -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let folder = tempfile::Builder::new().prefix("tidelog-demo-").tempdir();
    let folder = folder.context("cannot make a temporary folder; TMPDIR says where")?;
    print("Starting a temporary cluster: 3 metadata nodes, 3 bookies and 3 brokers, each a process.")?;
    let (listen, data_dir) = ("127.0.0.1:0".to_owned(), folder.path().to_owned());
    let plan = Plan {
        metadata_nodes: Some(3),
        bookies: Some(3),
        brokers: 3,
        listen,
        data_dir,
        store: None,
        read_only: false,
        kafka: KafkaArgs::default(),
        new_topics: Default::default(),
        security: Default::default(),
        admin_token_file: None,
        signing_key_file: None,
        oidc: Default::default(),
        registry: Default::default(),
    };
    let mut cluster = LocalCluster::start(&plan).await?;
    let shown = tokio::select! {
        shown = show(&mut cluster) => shown,
        () = signals.next() => Err(anyhow!("interrupted")),
    };
    cluster.kill().await;
    shown.and(folder.close().context("cannot remove the temporary folder"))
}

async fn show(cluster: &mut LocalCluster) -> anyhow::Result<()> {
    cluster.ready().await?;
    let nodes = |role| cluster.children().iter().filter(move |child| child.role == role);
    let servers: Vec<_> = nodes(Role::Broker).map(|broker| broker.address.clone()).collect();
    let client = Client::connect(&servers).await?;
    client.create_topic(TOPIC, SettingsChange { partitions: Some(PARTITIONS as u32), ..Default::default() }).await?;

    print(format!("Topic {TOPIC:?} has {PARTITIONS} partitions. A message is confirmed once it is on 2 of 3 disks."))?;
    print("A producer sends to each partition every millisecond, and a consumer follows it.\n")?;
    let workload = Workload::start(&Env::real(), load(servers)).await?;
    let history = workload.history();
    every_partition_confirms(history).await?;
    history.take_longest_pause();
    print("1. All is well.")?;
    watch(history).await?;

    let owner = owner_of_first_partition(&client, cluster).await?;
    print(format!("2. kill -9 {}: {}, which owns partition 0.", owner.pid, owner.name))?;
    owner.signal(Signal::KILL);
    watch(history).await?;
    let heir = owner_of_first_partition(&client, cluster).await?;
    print(format!("   {} has taken over. No data moved, since brokers keep none.", heir.name))?;

    let bookie = nodes(Role::Bookie).next().expect("the plan has bookies");
    print(format!("3. kill -9 {}: {}, which holds a copy of every message.", bookie.pid, bookie.name))?;
    bookie.signal(Signal::KILL);
    watch(history).await?;
    print("   The other two bookies are a majority, so writes go on.")?;

    print("4. Reading the whole topic again, with both nodes still dead.")?;
    let tally = workload.finish().await?;
    ensure!(tally.failed == 0, "the producer got an error for {} of {} messages", tally.failed, tally.sent);
    print(format!("   {} messages sent, {} confirmed, {} read back.\n", tally.sent, tally.confirmed, tally.stored))?;
    print("Nothing was lost, repeated or reordered, and the producer saw no error.")
}

fn load(servers: Vec<String>) -> Load {
    Load {
        servers,
        topic: TOPIC.to_owned(),
        writers: vec![WriterKind::Idempotent],
        interval: Duration::from_millis(1),
        burst: PARTITIONS,
        body_bytes: 100..=100,
        call_timeout: Duration::from_secs(3),
    }
}

async fn owner_of_first_partition<'a>(client: &Client, cluster: &'a LocalCluster) -> anyhow::Result<&'a Child> {
    let first = client.topic(TOPIC).await?.partitions.into_iter().next().unwrap_or_default();
    cluster.children().iter().find(|child| child.address == first.owner).context("partition 0 has no owner")
}

/// Lets the load run for a while, and tells the longest pause in it.
async fn watch(history: &History) -> anyhow::Result<()> {
    sleep(WATCH).await;
    every_partition_confirms(history).await?;
    let pause_ms = history.take_longest_pause().as_secs_f64() * 1e3;
    print(format!("   Longest pause between a partition's confirmations: {pause_ms:.0} ms."))
}

/// A pause is known only once it is over.
async fn every_partition_confirms(history: &History) -> anyhow::Result<()> {
    let since = Instant::now();
    while history.partitions_confirmed_since(since) < PARTITIONS {
        ensure!(since.elapsed() < PATIENCE, "a partition has confirmed nothing for {PATIENCE:?}");
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
