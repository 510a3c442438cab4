//! Just enough of a Kafka client: one request at a time, to the broker that the protocol says.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{FindCoordinatorRequest, MetadataRequest, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use tidelog_env::network::Connection;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::cluster::Cluster;
use crate::node::Role;

/// Longer than a round of joining takes.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}

/// One client's connections, by address.
pub(super) struct Wire<'a> {
    cluster: &'a Cluster,
    connections: BTreeMap<String, Box<dyn Connection>>,
}

impl<'a> Wire<'a> {
    pub(super) fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, connections: BTreeMap::new() }
    }

    /// A call that fails closes its connection.
    pub(super) async fn call<R: Request>(&mut self, address: &str, version: i16, request: &R) -> Result<R::Response> {
        let mut frame = Vec::new();
        let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
        header.encode(&mut frame, R::header_version(version))?;
        request.encode(&mut frame, version)?;
        let call = async {
            let mut connection = match self.connections.remove(address) {
                Some(connection) => connection,
                None => self.cluster.env.network.connect(address).await?,
            };
            connection.write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat()).await?;
            let mut answer = vec![0; connection.read_u32().await? as usize];
            connection.read_exact(&mut answer).await?;
            self.connections.insert(address.to_owned(), connection);
            anyhow::Ok(Bytes::from(answer))
        };
        let mut answer = timeout(CALL_TIMEOUT, call).await??;
        ResponseHeader::decode(&mut answer, R::Response::header_version(version))?;
        Ok(R::Response::decode(&mut answer, version).expect("a broker's answer is well formed"))
    }

    fn any_broker(&self) -> String {
        self.cluster.dice.pick(&self.cluster.all(Role::Broker)).kafka_address()
    }

    /// The address of a partition's leader.
    pub(super) async fn leader(&mut self, topic: &str, partition: i32) -> Result<String> {
        self.leaders(topic).await?.remove(&partition).context("it has no leader")
    }

    /// The same for each of a topic's partitions that has one.
    pub(super) async fn leaders(&mut self, topic: &str) -> Result<BTreeMap<i32, String>> {
        let topics = vec![MetadataRequestTopic::default().with_name(Some(text(topic)))];
        let found = self.call(&self.any_broker(), 8, &MetadataRequest::default().with_topics(Some(topics))).await?;
        let leaders = found.topics.iter().flat_map(|topic| &topic.partitions).filter_map(|partition| {
            let leader = found.brokers.iter().find(|broker| broker.node_id == partition.leader_id)?;
            Some((partition.partition_index, format!("{}:{}", leader.host, leader.port)))
        });
        Ok(leaders.collect())
    }

    /// The address of a group's coordinator.
    pub(super) async fn coordinator(&mut self, group: &str) -> Result<String> {
        self.find(FindCoordinatorRequest::default().with_key(text(group))).await
    }

    /// The same for a transactional id.
    pub(super) async fn transaction_coordinator(&mut self, name: &str) -> Result<String> {
        const TRANSACTION: i8 = 1;
        self.find(FindCoordinatorRequest::default().with_key(text(name)).with_key_type(TRANSACTION)).await
    }

    async fn find(&mut self, request: FindCoordinatorRequest) -> Result<String> {
        let found = self.call(&self.any_broker(), 2, &request).await?;
        ensure!(found.error_code == 0, "there is no coordinator");
        Ok(format!("{}:{}", found.host, found.port))
    }
}
