//! All that a door can ask of a broker. Each operation admits its caller, validates its request, and finds the owners.

pub mod cluster;
pub mod deletions;
pub mod groups;
mod monitoring;
pub mod peers;
pub mod publishing;
pub mod reading;
pub mod sqs;
pub mod subscriptions;
pub mod tokens;
pub mod topics;
pub mod transactions;

use std::sync::Arc;

use tidelog_env::Task;
use tidelog_proto::{NodeId, Result};

use self::cluster::Cluster;
use self::deletions::Deletions;
use self::groups::{Attendance, Groups};
use self::monitoring::Sources;
pub(crate) use self::monitoring::Survey;
use self::peers::Peers;
use self::publishing::Publishing;
use self::reading::Reading;
use self::sqs::Sqs;
use self::subscriptions::Subscriptions;
use self::subscriptions::sharing::ShareGroups;
use self::tokens::Tokens;
use self::topics::Topics;
use self::transactions::Transactions;
use crate::access::{Caller, Need};
use crate::catalogs::Catalogs;
use crate::config::{Access, BrokerConfig};
use crate::coordinator::Coordinators;
use crate::queue::Queues;
use crate::routing::Router;

/// The services of one broker.
#[expect(missing_docs, reason = "their types say it")]
pub struct Services {
    pub node: NodeId,
    pub catalogs: Catalogs,
    pub topics: Topics,
    pub deletions: Deletions,
    pub publishing: Arc<Publishing>,
    pub reading: Reading,
    pub groups: Groups,
    pub subscriptions: Subscriptions,
    pub share_groups: ShareGroups,
    pub sqs: Sqs,
    pub transactions: Transactions,
    pub cluster: Cluster,
    pub tokens: Tokens,
    peers: Peers,
}

impl Services {
    /// Also returns the tasks that keep members, queues, coordinators and moves in step with the catalog.
    pub(crate) fn start(router: &Router, config: &BrokerConfig) -> (Self, [Task; 4]) {
        let (node, metadata) = (router.id(), router.metadata());
        let (queues, attendance) = (Queues::new(router.clone()), Attendance::default());
        let coordinators = Coordinators::new(router.clone(), queues.clone(), config.default_replicas);

        let BrokerConfig { default_replicas, default_partitions, create_topics: creates_on_publish, .. } = *config;
        let topics = Topics { router: router.clone(), default_replicas, default_partitions, creates_on_publish };
        let publishing = Arc::new(Publishing {
            router: router.clone(),
            queues: queues.clone(),
            coordinators: coordinators.clone(),
            topics: topics.clone(),
            round_robin: 0.into(),
        });
        let subscriptions = Subscriptions { router: router.clone(), queues: queues.clone() };
        let deletions = Deletions { router: router.clone(), keep: config.keep_deleted };
        let sqs = Sqs {
            router: router.clone(),
            topics: topics.clone(),
            deletions: deletions.clone(),
            subscriptions: subscriptions.clone(),
        };
        let tasks = [
            tidelog_env::spawn(attendance.clone().follow_catalog(node, metadata.clone())),
            tidelog_env::spawn(queues.clone().follow_catalog()),
            tidelog_env::spawn(coordinators.clone().follow_catalog()),
            tidelog_env::spawn(sqs.clone().run_moves()),
        ];
        let services = Self {
            node,
            catalogs: Catalogs(metadata.clone()),
            sqs,
            topics,
            deletions,
            transactions: Transactions {
                router: router.clone(),
                coordinators: coordinators.clone(),
                publishing: publishing.clone(),
                subscriptions: subscriptions.clone(),
                spare: Arc::default(),
            },
            publishing,
            reading: Reading { router: router.clone() },
            groups: Groups { router: router.clone(), attendance },
            share_groups: ShareGroups { subscriptions: subscriptions.clone() },
            subscriptions,
            cluster: Cluster { router: router.clone(), client_address: config.advertise_client.clone() },
            tokens: Tokens { router: router.clone(), are_checked: matches!(config.access, Access::Tokens(_)) },
            peers: Peers { router: router.clone(), queues, coordinators },
        };
        (services, tasks)
    }

    /// The service for other brokers, if the caller is one.
    pub fn peers(&self, caller: &Caller) -> Result<&Peers> {
        caller.require(Need::Node).map(|()| &self.peers)
    }

    pub(crate) async fn refresh(&self, survey: &Survey) {
        let (cluster, groups, subscriptions) = (self.cluster.clone(), self.groups.clone(), self.subscriptions.clone());
        let transactions = self.transactions.clone();
        survey.refresh(Sources { router: cluster.router.clone(), cluster, groups, subscriptions, transactions }).await;
    }
}
