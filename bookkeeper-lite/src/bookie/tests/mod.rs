//! Bookies and a metadata node in this process, over loopback, on disks in memory.

mod healing;
mod serving;

use tidelog_env::Task;
use tidelog_metadata::{Command, MetadataConfig, Seal};
use tidelog_proto::entry::Entry;
use tidelog_proto::wire::bookie::v1::bookie_client::BookieClient;
use tidelog_proto::wire::bookie::v1::{self as wire, AppendResult, read_request};
use tidelog_proto::{EntryId, Epoch, SegmentId, TopicSettings};
use tidelog_test_disk::MemoryDisk;
use tonic::Status;
use tonic::transport::Channel;

use super::*;
use crate::store::tests::{entries, segment, until};

/// The entries of every segment here: a few extents' worth.
const COUNT: u64 = 60;

struct Cluster {
    address: String,
    metadata: MetadataClient,
    _node: Task,
}

impl Cluster {
    /// A cluster with no bookie yet.
    async fn start() -> Self {
        let env = Env { disk: Arc::new(MemoryDisk::new(0)), ..Env::real() };
        let listener = env.network.listen("127.0.0.1:0").await.unwrap();
        let address = listener.address().to_string();
        let config = MetadataConfig {
            read_only: None,
            release: tidelog_proto::Release::current(),
            id: 1,
            peers: [(1, address.clone())].into(),
            data_dir: "/m".into(),
            join: false,
            store: Default::default(),
        };
        let node = tidelog_metadata::run(env.clone(), config, listener, Lifecycle::default());
        let _node = tidelog_env::spawn(async { node.await.unwrap() });
        let metadata = MetadataClient::connect(&env, std::slice::from_ref(&address)).await.unwrap();
        Self { address, metadata, _node }
    }

    async fn launch(&self, disk: &MemoryDisk) -> Running {
        let env = Env { disk: Arc::new(disk.clone()), ..Env::real() };
        let listener = env.network.listen("127.0.0.1:0").await.unwrap();
        let (address, lifecycle) = (listener.address().to_string(), Lifecycle::default());
        let config = BookieConfig {
            store: Default::default(),
            metadata: vec![self.address.clone()],
            advertise: address.clone(),
            zone: String::new(),
            data_dir: "/b".into(),
            max_disk_bytes: None,
            shared_dir: None,
            extent_bytes: 64 << 10,
            repair_bytes_per_second: DEFAULT_REPAIR_BYTES_PER_SECOND,
        };
        Running {
            client: BookieClient::new(rpc::channel(&env, &address).unwrap()),
            task: tidelog_env::spawn(run(env, config, listener, lifecycle.clone())),
            disk: disk.clone(),
            target: Target::default(),
            address,
            lifecycle,
        }
    }

    async fn bookie_on(&self, disk: &MemoryDisk) -> Running {
        let mut bookie = self.launch(disk).await;
        until(async || bookie.lifecycle.is_ready()).await;
        let catalog = self.metadata.sync().await.unwrap();
        let node = catalog.nodes(NodeRole::Bookie).find(|node| node.up && node.address == bookie.address).unwrap();
        bookie.target = Target { cluster: catalog.counters().cluster.0, bookie: node.id.0 };
        bookie
    }

    async fn bookie(&self) -> Running {
        self.bookie_on(&MemoryDisk::new(0)).await
    }

    async fn propose(&self, command: Command) {
        self.metadata.propose(command).await.unwrap();
    }

    fn epoch(&self) -> Epoch {
        self.metadata.catalog().partition(segment(1).partition).unwrap().epoch
    }

    /// Creates partition 1, opens its first segment, and gives each member the number of entries named.
    async fn open(&self, members: &[(&Running, u64)]) {
        let settings = TopicSettings { replicas: 1, ..TopicSettings::default() };
        self.propose(Command::CreateTopic { name: "orders".into(), settings, token: 1, kafka: Default::default() })
            .await;
        let ensemble = members.iter().map(|(member, _)| member.id()).collect();
        self.propose(Command::OpenSegment { id: segment(1), epoch: self.epoch(), ensemble }).await;
        for (member, count) in members {
            let results = member.append(entries(segment(1), 0..*count), Some(self.epoch())).await.unwrap();
            assert_eq!(results, vec![AppendResult::Stored; *count as usize]);
        }
    }

    async fn seal(&self) {
        let seal = Seal { end: EntryId(COUNT), ..Seal::default() };
        self.propose(Command::SealSegment { id: segment(1), epoch: self.epoch(), seal }).await;
    }

    fn is_member(&self, bookie: NodeId) -> bool {
        self.metadata.catalog().segment(segment(1)).unwrap().ensemble.contains(&bookie)
    }

    async fn until_reported(&self, bookie: &Running, condition: impl Fn(&Report) -> bool) {
        until(async || self.metadata.status().await.unwrap().reports.get(&bookie.id()).is_some_and(&condition)).await;
    }
}

struct Running {
    disk: MemoryDisk,
    address: String,
    target: Target,
    client: BookieClient<Channel>,
    lifecycle: Lifecycle,
    task: Task<Result<(), BookieError>>,
}

impl Running {
    fn id(&self) -> NodeId {
        NodeId(self.target.bookie)
    }

    async fn cut_power(self) -> MemoryDisk {
        self.task.abort();
        self.task.await.unwrap_err();
        self.disk.crash();
        self.disk
    }

    async fn stop(self) -> MemoryDisk {
        self.lifecycle.stop();
        self.task.await.unwrap().unwrap();
        self.disk
    }

    /// Sends each entry in a request of its own, without waiting for answers.
    async fn append(&self, entries: Vec<Entry>, epoch: Option<Epoch>) -> Result<Vec<AppendResult>, Status> {
        let (target, epoch) = (Some(self.target), epoch.map(|epoch| epoch.0));
        let request = |entry: Entry| wire::AppendRequest {
            target,
            appends: vec![wire::Append { entry: Some(entry.into()), epoch, has_dead_letters: false }],
        };
        let requests: Vec<_> = entries.into_iter().map(request).collect();
        let mut responses = self.client.clone().append(tokio_stream::iter(requests)).await?.into_inner();
        let mut results = Vec::new();
        while let Some(response) = responses.message().await? {
            results.extend(response.results());
        }
        Ok(results)
    }

    /// The partition's epoch, and the segment's holding.
    async fn fence(&self, id: SegmentId, epoch: u64) -> Result<(u64, Option<u64>), Status> {
        let fences = vec![wire::Fence { partition: id.partition.0, epoch, segments: vec![id.into()] }];
        let response = self.client.clone().fence(wire::FenceRequest { target: Some(self.target), fences }).await?;
        let result = response.into_inner().results.remove(0);
        Ok((result.epoch, result.holdings[0].entries))
    }

    async fn holding(&self) -> Option<u64> {
        self.fence(segment(1), 0).await.unwrap().1
    }

    async fn read(&self, first: u64) -> Result<Vec<Entry>, Status> {
        let request = wire::ReadRequest {
            target: Some(self.target),
            segment: Some(segment(1).into()),
            from: Some(read_request::From::Entry(first)),
            end_entry: COUNT,
            max_bytes: u32::MAX,
            ..Default::default()
        };
        let entries = self.client.clone().read(request).await?.into_inner().entries;
        Ok(entries.into_iter().map(|entry| entry.try_into().unwrap()).collect())
    }

    async fn has_all(&self) -> bool {
        self.read(0).await.is_ok_and(|read| read == entries(segment(1), 0..COUNT))
    }
}
