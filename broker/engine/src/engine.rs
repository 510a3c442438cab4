//! Puts the layers together.

use std::sync::{Arc, OnceLock};

use prometheus_client::registry::Registry;
use tidelog_env::{Env, Task};
use tidelog_metadata::{MetadataClient, StoreLink};
use tidelog_proto::{NodeId, Result};
use tokio_util::task::TaskTracker;

use crate::access::Authenticator;
use crate::catalogs;
use crate::config::BrokerConfig;
use crate::metrics::Metrics;
use crate::partition::{Context, Partitions};
use crate::routing::Router;
use crate::services::{Services, Survey};

/// A broker without its doors. Its port is open before the metadata service has answered, and its services start then.
pub struct Engine {
    /// Its clock, randomness and threads.
    pub env: Env,
    /// How it is set up.
    pub config: BrokerConfig,
    /// Finds out who calls.
    pub authenticator: Authenticator,
    /// The publishes that it answers before it stops.
    pub publishes: TaskTracker,
    metrics: Metrics,
    survey: Survey,
    services: OnceLock<Arc<Services>>,
}

impl Engine {
    /// An engine that answers "try again" until [`Engine::connect`]. It adds its metrics to `registry`.
    pub fn new(env: Env, config: BrokerConfig, registry: &mut Registry) -> Arc<Self> {
        let (metrics, survey) = (Metrics::register(registry), Survey::default());
        registry.register_collector(Box::new(survey.clone()));
        let authenticator = Authenticator::new(&env, &config, metrics.clone());
        let (publishes, services) = Default::default();
        Arc::new(Self { env, config, authenticator, publishes, metrics, survey, services })
    }

    /// Serves the partitions and members that the catalog gives to the broker `id`, for as long as the tasks live.
    pub fn connect(&self, id: NodeId, metadata: &MetadataClient, link: StoreLink) -> (Arc<Services>, [Task; 6]) {
        let partitions = Partitions::new(Context::new(&self.env, id, metadata, link, &self.config, &self.metrics));
        let owning = tidelog_env::spawn(partitions.clone().follow_catalog());
        let (services, [members, queues, coordinators, moves]) =
            Services::start(&Router::new(partitions, self.publishes.clone()), &self.config);
        let (services, tokens) = (Arc::new(services), self.authenticator.connect(metadata));
        assert!(self.services.set(services.clone()).is_ok(), "an engine connects once");
        (services, [owning, members, queues, coordinators, moves, tokens])
    }

    /// Its services, once it is connected.
    pub fn services(&self) -> Result<&Arc<Services>> {
        self.services.get().ok_or_else(catalogs::not_connected)
    }

    /// Brings up to date the metrics that take asking other nodes.
    pub async fn refresh_metrics(&self) {
        if let Some(services) = self.services.get() {
            services.refresh(&self.survey).await;
        }
    }
}
