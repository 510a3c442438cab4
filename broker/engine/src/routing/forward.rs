//! Calls to other brokers, for the partitions that they own.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_env::{Env, rpc};
use tidelog_metadata::{Catalog, Node, NodeRole};
use tidelog_proto::batch::Batch;
use tidelog_proto::wire::batch::v1 as wire;
use tidelog_proto::wire::batch::v1::batches_client::BatchesClient;
use tidelog_proto::wire::coordinator::v1::coordinators_client::CoordinatorsClient;
use tidelog_proto::wire::owner::v1::PublishPrivateRequest;
use tidelog_proto::wire::owner::v1::owners_client::OwnersClient;
use tidelog_proto::wire::queue::v1::queues_client::QueuesClient;
use tidelog_proto::wire::v1::cluster_client::ClusterClient;
use tidelog_proto::{Acks, Error, FetchLimits, Fetched, Position, Published, Result, duration_to_wire, limits};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use super::route::Remote;
use super::{Route, Router};

/// An owner that hands over and stops has sent its answers before; this is how long they may take to arrive.
const ANSWER_GRACE: Duration = Duration::from_millis(100);

/// One that runs on answers every call, but may be busy, and the news of the new epoch can overtake its answers.
const LIVE_ANSWER_GRACE: Duration = Duration::from_secs(5);

/// After this long without the bytes from nearby, the owner is asked for them. It may have them in its cache.
const NEARBY_PATIENCE: Duration = Duration::from_secs(2);

/// Brokers come and go under new addresses, so the connections to them are not kept without end.
const PEERS: usize = 1024;

/// One connection to each other broker, made when it is first needed.
pub(super) struct Channels {
    env: Env,
    channels: Mutex<BTreeMap<String, Channel>>,
}

impl Channels {
    pub(super) fn new(env: &Env) -> Self {
        Self { env: env.clone(), channels: Mutex::default() }
    }

    pub(super) fn client(&self, address: &str) -> Result<BatchesClient<Channel>> {
        Ok(BatchesClient::new(self.channel(address)?).max_decoding_message_size(limits::FRAME_BYTES))
    }

    fn channel(&self, address: &str) -> Result<Channel> {
        let mut channels = self.channels.lock();
        if let Some(channel) = channels.get(address) {
            return Ok(channel.clone());
        }
        if channels.len() >= PEERS {
            channels.clear();
        }
        let channel = rpc::channel(&self.env, address).map_err(|error| Error::unavailable(error.to_string()))?;
        Ok(channels.entry(address.to_owned()).or_insert(channel).clone())
    }
}

impl Router {
    /// The connection to the broker at `address`.
    pub(crate) fn channel_to(&self, address: &str) -> Result<Channel> {
        self.0.channels.channel(address)
    }

    /// The queues of the broker at `address`.
    pub(crate) fn queues_at(&self, address: &str) -> Result<QueuesClient<Channel>> {
        Ok(QueuesClient::new(self.channel_to(address)?).max_decoding_message_size(usize::MAX))
    }

    /// The partitions of the broker at `address`.
    pub(super) fn owners_at(&self, address: &str) -> Result<OwnersClient<Channel>> {
        Ok(OwnersClient::new(self.channel_to(address)?).max_decoding_message_size(limits::FRAME_BYTES))
    }

    /// The coordinators of the broker at `address`.
    pub(crate) fn coordinators_at(&self, address: &str) -> Result<CoordinatorsClient<Channel>> {
        Ok(CoordinatorsClient::new(self.channel_to(address)?).max_decoding_message_size(limits::FRAME_BYTES))
    }

    /// Makes a call that is safe to repeat. A broker that is frozen is waited for only until it is taken for dead.
    pub(crate) async fn remotely<T>(
        &self,
        owner: &Node,
        call: impl Future<Output = tonic::Result<tonic::Response<T>>>,
    ) -> Result<T> {
        let mut catalogs = self.metadata().watch();
        let is_down =
            async { drop(catalogs.wait_for(|catalog| catalog.node(owner.id).is_none_or(|node| !node.up)).await) };
        tokio::select! {
            biased;
            answer = call => answer.map(tonic::Response::into_inner).map_err(|status| Error::from_read(&status)),
            () = is_down => Err(Error::unavailable("a partition's owner was replaced before it answered; try again")),
            () = sleep(limits::ANSWER_TIME) => Err(Error::unavailable("a partition's owner did not answer; try again")),
        }
    }

    /// The broker at `address`, for what it knows of itself.
    pub(crate) fn cluster_at(&self, address: &str) -> Result<ClusterClient<Channel>> {
        self.channel_to(address).map(ClusterClient::new)
    }

    /// Publishes through the owner of `epoch`. An owner that is frozen is waited for only until it is replaced.
    pub(super) async fn forward_publish(
        &self,
        route: &Route,
        &Remote { ref address, epoch, is_far }: &Remote,
        batch: Batch,
        acks: Acks,
    ) -> Result<Published> {
        if is_far {
            self.context().metrics.cross_zone.forwarding.inc_by(batch.size_bytes() as u64);
        }
        self.context().metrics.forwarded_calls.inc();
        let request =
            wire::PublishRequest { target: Some(route.forwarded()), batch: batch.into(), acks: acks.to_wire() };
        let answer = async {
            let answer = if route.is_private {
                let answer =
                    self.owners_at(address)?.publish_private(PublishPrivateRequest { publish: Some(request) }).await;
                answer.map(|answer| answer.into_inner().published.unwrap_or_default())
            } else {
                wire::PUBLISH.call(self.channel_to(address)?, request).await.map(tonic::Response::into_inner)
            };
            answer.map(Into::into).map_err(|status| Error::from_write(&status))
        };
        let replaced = async {
            self.owner_changed(route, epoch).await;
            drop(timeout(LIVE_ANSWER_GRACE, self.broker_down(address)).await);
            sleep(ANSWER_GRACE).await;
        };
        tokio::select! {
            biased;
            answer = answer => answer,
            () = replaced => Err(Error::outcome_unknown("the partition's owner was replaced before it answered")),
            () = sleep(limits::ANSWER_TIME) => Err(Error::outcome_unknown("the partition's owner did not answer")),
        }
    }

    async fn broker_down(&self, address: &str) {
        let is_up = |catalog: &Catalog| catalog.nodes(NodeRole::Broker).any(|node| node.up && node.address == address);
        drop(self.metadata().watch().wait_for(|catalog| !is_up(catalog)).await);
    }

    /// Across zones, only references come from the owner: see `partition/references.rs`.
    pub(super) async fn forward_fetch(
        &self,
        route: &Route,
        owner: &Remote,
        from: Position,
        limits: FetchLimits,
    ) -> Result<Fetched> {
        let (mut fetched, references) = self.fetch_from(route, owner, (from, limits), owner.is_far).await?;
        if let Some(references) = references {
            let resolving = self.context().resolve((route.partition_id(), owner.epoch), references);
            fetched.batches = timeout(NEARBY_PATIENCE, resolving).await.unwrap_or_default();
            if !fetched.batches.is_empty() {
                return Ok(fetched);
            }
            let again = (Position::Offset(fetched.offset), FetchLimits { wait: Duration::ZERO, ..limits });
            (fetched, _) = self.fetch_from(route, owner, again, false).await?;
        }
        if owner.is_far {
            self.context().metrics.cross_zone.forwarding.inc_by(fetched.size_bytes() as u64);
        }
        Ok(fetched)
    }

    async fn fetch_from(
        &self,
        route: &Route,
        &Remote { ref address, epoch, .. }: &Remote,
        (from, limits): (Position, FetchLimits),
        by_reference: bool,
    ) -> Result<(Fetched, Option<wire::References>)> {
        self.context().metrics.forwarded_calls.inc();
        let owner = self.channel_to(address)?;
        let request = wire::FetchRequest {
            target: Some(route.forwarded()),
            from: Some(from.into()),
            max_bytes: limits.max_bytes as u32,
            max_messages: limits.max_messages as u32,
            wait: Some(duration_to_wire(limits.wait)),
            by_reference,
        };
        let answer = async {
            let answer = wire::FETCH.call(owner, request).await.map_err(|status| Error::from_read(&status))?;
            let damaged = |cause| Error::unavailable(format!("the owner's answer arrived damaged: {cause}"));
            let mut answer = answer.into_inner();
            let references = answer.references.take();
            Ok((Fetched::try_from(answer).map_err(damaged)?, references))
        };
        tokio::select! {
            biased;
            answer = answer => answer,
            () = self.owner_changed(route, epoch) => Err(Error::unavailable("the partition is changing owners; try again")),
            () = sleep(limits.wait + limits::ANSWER_TIME) => Err(Error::unavailable("the partition's owner did not answer")),
        }
    }
}
