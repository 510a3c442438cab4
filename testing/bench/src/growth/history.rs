//! What weeks of tiered segments cost. Nobody can wait that long, so a cluster is recovered from a bucket that has only
//! their records: a snapshot and manifests, as a cluster leaves them, and no messages.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use tidelog_client::{Client, Message, ProducerOptions};
use tidelog_env::Env;
use tidelog_harness::{Cluster, Node, Sandbox};
use tidelog_metadata::{
    Catalog, Change, Counters, Manifest, Marker, Object, Partition, Seal, Segment, Snapshot, Store, Topic,
};
use tidelog_node::bucket::{Bucket, MemoryBucket};
use tidelog_proto::{
    ClaimId, ClusterId, EntryId, Epoch, LogKind, Offset, PartitionId, Release, SegmentId, Timestamp, TopicId,
    TopicSettings,
};
use tokio::time::sleep;

use super::Figures;
use crate::report::mebibytes;
use crate::rig::TOPIC;

const HOUR: Duration = Duration::from_secs(3600);

/// An hour of 100,000 messages a second over 10,000 partitions.
const SEGMENT_MESSAGES: u64 = 36_000;
const SEGMENT_BYTES: u64 = SEGMENT_MESSAGES * 1_024;

pub(super) async fn weeks(partitions: u32, duration: Duration) -> anyhow::Result<Figures> {
    let (one, ten) = (measure(partitions, 1, duration).await?, measure(partitions, 10, duration).await?);
    Ok(vec![
        ("with a week: the largest metadata node, MiB", one[0]),
        ("  the largest broker, MiB", one[1]),
        ("  the largest bookie, MiB", one[2]),
        ("  a snapshot, MB", one[3]),
        ("with ten weeks: the largest metadata node, MiB", ten[0]),
        ("  the largest broker, MiB", ten[1]),
        ("  the largest bookie, MiB", ten[2]),
        ("  a snapshot, MB", ten[3]),
    ])
}

/// Every partition gets a message, and so an open segment, while its oldest ones go on expiring.
async fn measure(partitions: u32, weeks: u32, duration: Duration) -> anyhow::Result<[f64; 4]> {
    let (sandbox, hours) = (Sandbox::new(), weeks * 7 * 24);
    let folder = Path::new(&sandbox.path("store")).to_owned();
    write_bucket(&folder, partitions, hours).await?;
    let cluster = Cluster::plan(3, 3, 3).with_store(&format!("file://{}", folder.display())).started();
    let client = Client::connect(cluster.servers()).await?;
    let producer = client.producer(TOPIC, ProducerOptions::default()).await?;
    for partition in 0..partitions {
        producer.send_to(partition, Message::new("x")).await?;
    }
    producer.flush().await?;
    sleep(duration).await;
    let largest = |nodes: &[Node]| mebibytes(nodes.iter().map(|it| it.process().memory_bytes()).max().unwrap_or(0));
    let [metadata, brokers, bookies] = [&cluster.metadata, &cluster.brokers, &cluster.bookies].map(|it| largest(it));

    let objects = client.cluster().await?.store.context("there is no store")?.objects;
    ensure!(objects >= u64::from(partitions * (hours - 1)), "only {objects} segments are kept");
    let (before, _) = newest_snapshot(&folder)?;
    client.create_topic("for-a-snapshot", Default::default()).await?;
    while newest_snapshot(&folder)?.0 == before {
        sleep(Duration::from_millis(100)).await;
    }
    Ok([metadata, brokers, bookies, newest_snapshot(&folder)?.1 as f64 / 1e6])
}

/// Its name and size.
fn newest_snapshot(folder: &Path) -> anyhow::Result<(String, u64)> {
    let files = fs::read_dir(folder.join("snapshots"))?.flatten();
    let files = files.filter_map(|file| Some((file.file_name().into_string().ok()?, file.metadata().ok()?.len())));
    // A file that is being written has a suffix.
    files.filter(|(name, _)| name.bytes().all(|it| it == b'-' || it.is_ascii_digit())).max().context("no snapshot")
}

async fn write_bucket(folder: &Path, partitions: u32, hours: u32) -> anyhow::Result<()> {
    let (now, mut catalog) = (Timestamp::from(Env::real().clock.now()), Catalog::default());
    let (cluster, topic) = (ClusterId(1), TopicId(1));
    let ids: Vec<_> = (1..=partitions.into()).map(PartitionId).collect();
    for (number, id) in (0..).zip(&ids) {
        // The partitions roll in turn, and have got to different points between two manifests.
        let newest_at = Timestamp(now.0 - (HOUR * number / partitions).as_millis() as i64);
        let mut log: Vec<_> = (0..hours).map(|hour| segment(*id, hour.into(), hours.into(), newest_at)).collect();
        let (bucket, between) =
            (MemoryBucket::default(), 1 + number as usize % 4..log.len() - 1 - number as usize / 4 % 4);
        let manifest = Manifest::write(&bucket, &(&bucket as &dyn Bucket), &log[between.clone()], ClaimId(1)).await?;
        log.splice(between, [manifest]);
        log.into_iter().for_each(|segment| catalog.apply(Change::Segment(segment)));
        copy(&bucket, folder).await?;
        let mut partition = Partition::new(*id, topic, number);
        (partition.next_segments[0], partition.upkeep.covered) = (hours.into(), hours.into());
        catalog.apply(Change::Partition(partition));
    }
    let settings = TopicSettings { partitions, retention: HOUR * hours, ..TopicSettings::default() };
    catalog.apply(Change::Topic(Arc::new(Topic { partitions: ids, ..Topic::new(topic, TOPIC.into(), settings) })));
    let (last_partition, format) = (PartitionId(partitions.into()), Release::FORMAT);
    catalog.apply(Change::Counters(Counters {
        cluster,
        last_topic: topic,
        last_partition,
        format,
        ..Default::default()
    }));
    let last_claim = ClaimId(u64::from(partitions) * u64::from(hours));
    catalog.apply(Change::Store(Store { recoveries: 1, last_claim, ..Store::default() }));

    let bucket = MemoryBucket::default();
    Marker { cluster, recovered: true }.write(&bucket).await?;
    Snapshot { catalog, taken_at: now }.write(&Env::real(), &bucket).await?;
    copy(&bucket, folder).await
}

fn segment(partition: PartitionId, number: u64, count: u64, newest_at: Timestamp) -> Segment {
    let at = Timestamp(newest_at.0 - (count - 1 - number) as i64 * HOUR.as_millis() as i64);
    let seal = Seal {
        end: EntryId(SEGMENT_MESSAGES),
        first_offset: Offset(number * SEGMENT_MESSAGES),
        next_offset: Offset((number + 1) * SEGMENT_MESSAGES),
        latest_timestamp: at,
        appended_at: at,
        size_bytes: SEGMENT_BYTES,
        has_transactions: false,
    };
    let claim = ClaimId((partition.0 - 1) * count + number + 1);
    let object = Object { claim, size_bytes: SEGMENT_BYTES + 1_000, index_at: SEGMENT_BYTES, ..Object::default() };
    let id = SegmentId { partition, log: LogKind::Messages, number };
    Segment { id, epoch: Epoch(0), ensemble: Vec::new(), seal: Some(seal), sealed_at: Some(at), object: Some(object) }
}

/// A store in a folder would flush each file.
async fn copy(bucket: &dyn Bucket, folder: &Path) -> anyhow::Result<()> {
    for found in bucket.objects().list(None).try_collect::<Vec<_>>().await? {
        let path = folder.join(found.location.as_ref());
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        fs::write(path, bucket.objects().get(&found.location).await?.bytes().await?)?;
    }
    Ok(())
}
