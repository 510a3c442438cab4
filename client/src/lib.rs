//! The Rust client for Tidelog.
//!
//! A [`Client`] manages topics, and makes a [`Producer`] or a [`Consumer`] for one. Both talk to each partition's
//! owner directly, and follow it when another broker takes over. So does a [`Member`] of a group. A
//! [`Queue`] manages a subscription, and makes a [`Worker`] for it. [`Client::transact`] and a [`Transactor`] publish, ack and
//! commit offsets in one step.
//!
//! ```no_run
//! use tidelog_client::{Client, ConsumerOptions, Message, ProducerOptions, SettingsChange};
//!
//! #[tokio::main]
//! async fn main() -> tidelog_client::Result<()> {
//!     let client = Client::connect(["127.0.0.1:7650"]).await?;
//!     client.create_topic("orders", SettingsChange { partitions: Some(3), ..Default::default() }).await?;
//!
//!     let producer = client.producer("orders", ProducerOptions::default()).await?;
//!     let delivery = producer.send(Message::new("paid").with_key("order-7")).await?;
//!     println!("stored in partition {}", delivery.await?.partition);
//!
//!     let mut consumer = client.consumer("orders", ConsumerOptions::default().until_end(true)).await?;
//!     while let Some(stored) = consumer.next().await? {
//!         println!("{} at offset {}: {:?}", stored.partition, stored.offset, stored.message.body);
//!     }
//!     Ok(())
//! }
//! ```

mod admin;
mod aside;
mod brokers;
mod call;
mod consumer;
mod deletions;
mod group;
mod handler;
#[doc(hidden)]
pub mod mirroring;
mod operations;
mod options;
mod producer;
mod routes;
mod subscriptions;
mod tokens;
mod transaction;
mod worker;

use std::fmt;
use std::sync::Arc;

pub use bytes::Bytes;
use tidelog_env::Env;
pub use tidelog_env::tls::{TlsError, Trust};
pub use tidelog_proto::access::{Pattern, Right, Secret, TokenSettings};
pub use tidelog_proto::batch::Compression;
pub use tidelog_proto::subscription;
pub use tidelog_proto::wire::v1::{
    Counts, CreateTokenResponse as CreatedToken, Deleted, Explanation, GetClusterResponse as Cluster, Group,
    GroupMember, GroupPartition, HeldRun, Holdup, HotKey, ListDeletedResponse as Deletions,
    ListTransactionsResponse as Transactions, Loss, Move, Node, Partition, PartitionOffset,
    PeekResponse as DeadLetters, Peeked, RedriveChoice, ReopenTopicResponse as Reopening, Role, Store, Subscription,
    SubscriptionWorker, Token, Topic, TransactionPart, TransactionStatus,
};
pub use tidelog_proto::{
    Acks, Error, ErrorCode, Header, Message, Offset, Position, Result, SettingsChange, StoredMessage,
    SubscriptionChange, SubscriptionSettings, Timestamp, TopicSettings, limits,
};

pub use crate::admin::CreatedTopic;
use crate::brokers::Brokers;
pub use crate::consumer::{Consumer, ConsumerOptions};
pub use crate::deletions::RestoreOptions;
pub use crate::group::{GroupOptions, Member, OnExhausted, ProcessError, ProcessOptions, Received, Seek};
pub use crate::options::ClientOptions;
pub use crate::producer::{Delivered, Delivery, Producer, ProducerOptions};
pub use crate::subscriptions::{Clearing, Preview, Queue, SeekPreview};
pub use crate::transaction::{Actions, Transaction, Transactor, TransactorOptions};
pub use crate::worker::{Job, Outcome, Worker, WorkerOptions};

/// The way into one cluster. Cheap to clone; clones share their connections.
#[derive(Clone)]
pub struct Client {
    brokers: Arc<Brokers>,
}

impl Client {
    /// Connects to the cluster that the brokers at `servers`, each `HOST:PORT`, belong to. One of them is enough.
    /// Fails with [`ErrorCode::Unavailable`] if none answers within three seconds.
    pub async fn connect(servers: impl IntoIterator<Item: AsRef<str>>) -> Result<Self> {
        Self::connect_with(servers, ClientOptions::default()).await
    }

    /// Like [`Client::connect`], with TLS or a token. Fails with [`ErrorCode::Unauthenticated`] if that is no good.
    pub async fn connect_with(servers: impl IntoIterator<Item: AsRef<str>>, options: ClientOptions) -> Result<Self> {
        Self::connect_in(&Env::real(), servers, options).await
    }

    /// Like [`Client::connect_with`], on the network, clock and randomness of `env`.
    pub async fn connect_in(
        env: &Env,
        servers: impl IntoIterator<Item: AsRef<str>>,
        options: ClientOptions,
    ) -> Result<Self> {
        let brokers = Brokers::new(env, servers, options)?;
        brokers.first_contact().await?;
        Ok(Self { brokers: Arc::new(brokers) })
    }

    /// A producer for `topic`. A broker that creates topics on a publish does so here.
    pub async fn producer(&self, topic: &str, options: ProducerOptions) -> Result<Producer> {
        Producer::start(&self.brokers, topic, options).await
    }

    /// A consumer of `topic`. [`Position::Latest`] and [`ConsumerOptions::until_end`] refer to the moment of this call.
    pub async fn consumer(&self, topic: &str, options: ConsumerOptions) -> Result<Consumer> {
        Consumer::start(self, topic, options).await
    }

    /// Joins `group`, which is created if need be, to read a share of the partitions of `topics`.
    pub async fn join(
        &self,
        group: &str,
        topics: impl IntoIterator<Item: AsRef<str>>,
        options: GroupOptions,
    ) -> Result<Member> {
        Member::join(self, group, topics.into_iter().map(|topic| topic.as_ref().to_owned()).collect(), options).await
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("servers", &self.brokers.servers()).finish_non_exhaustive()
    }
}
