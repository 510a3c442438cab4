//! A Kafka as the source. Every request has a fixed version, which Kafka has served since 2.8.
//!
//! Batches are taken as they are stored, which no client library offers: most are copied without being decompressed.

mod connections;
mod records;
mod settings;

use std::collections::BTreeMap;

use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    DescribeConfigsRequest, FetchRequest, ListGroupsRequest, ListOffsetsRequest, MetadataRequest, MetadataResponse,
    OffsetFetchRequest, TopicName,
};
use parking_lot::Mutex;
use tidelog_env::Env;
use tidelog_proto::{Error, Offset, Result, SettingsChange, limits};

use self::connections::{Connections, check};
pub use self::connections::{KafkaOptions, Login};
use crate::source::{Bounds, Commits, Read, replaced};

const READ_UNCOMMITTED: i8 = 0;
const READ_COMMITTED: i8 = 1;
const EARLIEST: i64 = -2;
const LATEST: i64 = -1;
const TOPIC_RESOURCE: i8 = 2;

pub(crate) struct Kafka {
    connections: Connections,
    /// Those that were given and those that have been listed. The one that has answered last is first.
    servers: Mutex<Vec<String>>,
    /// By topic, as of the last look at its bounds.
    layouts: Mutex<BTreeMap<String, Layout>>,
}

#[derive(Clone)]
struct Layout {
    id: u128,
    /// The address and the epoch of each partition's leader.
    leaders: Vec<Option<(String, i32)>>,
}

fn topic_name(name: &str) -> TopicName {
    TopicName(name.to_owned().into())
}

fn addresses(metadata: &MetadataResponse) -> BTreeMap<i32, String> {
    let address =
        |host: &str, port| if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    metadata.brokers.iter().map(|broker| (broker.node_id.0, address(&broker.host, broker.port))).collect()
}

impl Kafka {
    pub(crate) fn new(env: &Env, options: KafkaOptions) -> Self {
        Self {
            servers: options.servers.clone().into(),
            connections: Connections::new(env, options),
            layouts: Mutex::default(),
        }
    }

    /// From any broker that answers. `None` asks for all topics.
    async fn metadata(&self, topics: Option<&[&str]>) -> Result<MetadataResponse> {
        let named = |name: &&str| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let request = MetadataRequest::default().with_topics(topics.map(|names| names.iter().map(named).collect()));
        let (request, mut failure) = (request.with_allow_auto_topic_creation(false), None);
        let servers = self.servers.lock().clone();
        for server in servers {
            match self.connections.call(&server, 10, &request).await {
                Ok(metadata) => {
                    let mut servers = self.servers.lock();
                    servers.retain(|known| *known != server);
                    servers.insert(0, server);
                    let new = Vec::from_iter(addresses(&metadata).into_values().filter(|it| !servers.contains(it)));
                    servers.extend(new);
                    return Ok(metadata);
                }
                Err(error) => drop(failure.get_or_insert(error)),
            }
        }
        Err(failure.unwrap_or_else(|| Error::invalid("name at least one broker as HOST:PORT")))
    }

    pub(crate) async fn cluster_id(&self) -> Result<String> {
        Ok(self.metadata(Some(&[])).await?.cluster_id.unwrap_or_default().to_string())
    }

    /// Without Kafka's own.
    pub(crate) async fn topics(&self) -> Result<Vec<String>> {
        let topics = self.metadata(None).await?.topics.into_iter().filter(|topic| !topic.is_internal);
        let mut names = Vec::from_iter(topics.filter_map(|topic| Some(topic.name?.to_string())));
        names.sort();
        Ok(names)
    }

    async fn layout(&self, name: &str) -> Result<Layout> {
        let metadata = self.metadata(Some(&[name])).await?;
        let found = metadata.topics.first().filter(|it| it.error_code != ResponseError::UnknownTopicOrPartition.code());
        let (topic, addresses) = (found.ok_or_else(|| Error::topic_not_found(name))?, addresses(&metadata));
        check(topic.error_code)?;
        let mut leaders = vec![None; topic.partitions.len()];
        for partition in &topic.partitions {
            let leader = addresses.get(&partition.leader_id.0).map(|address| (address.clone(), partition.leader_epoch));
            leaders.get_mut(partition.partition_index as usize).into_iter().for_each(|place| place.clone_from(&leader));
        }
        let layout = Layout { id: topic.topic_id.as_u128(), leaders };
        self.layouts.lock().insert(name.to_owned(), layout.clone());
        Ok(layout)
    }

    /// A topic's id and its settings.
    pub(crate) async fn describe(&self, name: &str) -> Result<(u128, SettingsChange)> {
        let Layout { id, leaders } = self.layout(name).await?;
        let resource = DescribeConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(name.to_owned().into());
        let request = DescribeConfigsRequest::default().with_resources(vec![resource.with_configuration_keys(None)]);
        let server = self.servers.lock()[0].clone();
        let result = self.connections.call(&server, 4, &request).await?.results.pop().unwrap_or_default();
        check(result.error_code).map_err(|error| error.within(format_args!("the settings of topic {name:?}")))?;
        let values = result.configs.iter().filter_map(|it| Some((it.name.as_str(), it.value.as_deref()?)));
        Ok((id, SettingsChange { partitions: Some(leaders.len() as u32), ..settings::from_kafka(&values.collect()) }))
    }

    pub(crate) async fn bounds(&self, name: &str, id: u128) -> Result<Vec<Option<Bounds>>> {
        let layout = Some(self.layout(name).await?).filter(|layout| layout.id == id).ok_or_else(|| replaced(name))?;
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for (number, (address, epoch)) in
            (0..).zip(&layout.leaders).filter_map(|(number, it)| Some((number, it.as_ref()?)))
        {
            let partition =
                ListOffsetsPartition::default().with_partition_index(number).with_current_leader_epoch(*epoch);
            by_leader.entry(address).or_default().push(partition);
        }
        let ask = async |address: &str, partitions: &[ListOffsetsPartition], (timestamp, isolation)| {
            let partitions = partitions.iter().map(|it| it.clone().with_timestamp(timestamp)).collect();
            let topic = ListOffsetsTopic::default().with_name(topic_name(name)).with_partitions(partitions);
            let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_isolation_level(isolation);
            let answer = self.connections.call(address, 6, &request.with_topics(vec![topic])).await;
            let partitions = answer.into_iter().flat_map(|it| it.topics).flat_map(|topic| topic.partitions);
            let known = partitions
                .filter(|it| it.error_code == 0)
                .filter_map(|it| Some((it.partition_index, Offset(it.offset.try_into().ok()?))));
            BTreeMap::from_iter(known)
        };
        let asking = by_leader.iter().map(async |(address, partitions)| {
            // In this order, only a transaction can keep the stable offset behind the end that was told before it.
            let ends = ask(address, partitions, (LATEST, READ_UNCOMMITTED)).await;
            let starts = ask(address, partitions, (EARLIEST, READ_UNCOMMITTED)).await;
            let stable = ask(address, partitions, (LATEST, READ_COMMITTED)).await;
            let bounds = stable.into_iter().filter_map(|(number, end)| {
                Some((
                    number,
                    Bounds {
                        start: *starts.get(&number)?.min(&end),
                        end,
                        held_back: ends.get(&number)?.0.saturating_sub(end.0),
                        set_aside_from: None,
                    },
                ))
            });
            Vec::from_iter(bounds)
        });
        let found = BTreeMap::from_iter(join_all(Vec::from_iter(asking)).await.into_iter().flatten());
        Ok((0..layout.leaders.len() as i32).map(|number| found.get(&number).copied()).collect())
    }

    pub(crate) async fn read(&self, (name, id): (&str, u128), partition: u32, from: Offset) -> Result<Read> {
        let layouts = || self.layouts.lock();
        let leader =
            layouts().get(name).filter(|it| it.id == id).and_then(|it| it.leaders.get(partition as usize)?.clone());
        let (address, epoch) = leader.ok_or_else(|| Error::unavailable("the partition has no leader"))?;
        let wanted = FetchPartition::default()
            .with_partition(partition as i32)
            .with_current_leader_epoch(epoch)
            .with_fetch_offset(from.0 as i64)
            .with_partition_max_bytes(limits::DEFAULT_ANSWER_BYTES as i32);
        let topic = FetchTopic::default().with_topic(topic_name(name)).with_partitions(vec![wanted]);
        let request = FetchRequest::default().with_isolation_level(READ_COMMITTED).with_topics(vec![topic]);
        let answer = self.connections.call(&address, 12, &request).await?;
        check(answer.error_code)?;
        let data = answer.responses.into_iter().flat_map(|topic| topic.partitions).next().unwrap_or_default();
        if let Err(error) = check(data.error_code) {
            self.layout(name).await?;
            return Err(error);
        }
        let aborted =
            data.aborted_transactions.into_iter().flatten().map(|it| (it.first_offset as u64, it.producer_id.0 as u64));
        records::committed(data.records.unwrap_or_default(), aborted.collect(), from)
    }

    /// Each broker tells of the groups that it coordinates.
    pub(crate) async fn commits(&self) -> Result<Vec<Commits>> {
        let mut all = Vec::new();
        for address in addresses(&self.metadata(Some(&[])).await?).into_values() {
            let listed = self.connections.call(&address, 4, &ListGroupsRequest::default()).await?;
            check(listed.error_code)?;
            for group in
                listed.groups.into_iter().filter(|group| ["", "consumer", "streams"].contains(&&*group.protocol_type))
            {
                let request = OffsetFetchRequest::default().with_group_id(group.group_id.clone()).with_topics(None);
                let (answer, name) = (self.connections.call(&address, 7, &request).await?, group.group_id.to_string());
                check(answer.error_code).map_err(|error| error.within(format_args!("group {name:?}")))?;
                let offsets = answer.topics.into_iter().map(|topic| {
                    let committed = topic.partitions.iter().filter(|it| it.error_code == 0 && it.committed_offset >= 0);
                    (
                        topic.name.to_string(),
                        committed.map(|it| (it.partition_index as u32, Offset(it.committed_offset as u64))).collect(),
                    )
                });
                let has_members = !["Empty", "Dead"].contains(&&*group.group_state);
                all.push(Commits { group: name, has_members, offsets: offsets.collect() });
            }
        }
        Ok(all)
    }
}
