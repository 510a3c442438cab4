//! `tidelog dev`: one node of each role in one process. They talk over loopback, as they would between machines.

use bookkeeper_lite::bookie::BookieConfig;
use clap::Args;
use tidelog_broker::BrokerConfig;
use tidelog_metadata::MetadataConfig;
use tidelog_node::data_dir::DataDir;
use tidelog_proto::Release;

use super::address::{from_this_machine, listen};
use super::roles::{DiskArg, ServingArgs, bookie_role, broker_role, metadata_role};
use super::store::{ReadOnlyArg, StoreArg};
use super::supervisor::{READY, supervise};
use super::{DataDirArg, announce};

const EXAMPLES: &str = "\
Examples:
  tidelog dev
  tidelog dev --data-dir /tmp/scratch --kafka-listen off
  tidelog dev --admin-token-file admin.token
  tidelog dev --data-dir /tmp/rehearsal --store s3://logs/production --read-only
  tidelog dev --listen 0.0.0.0:7650 --insecure --advertise-client localhost:7650";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct DevArgs {
    #[command(flatten)]
    data_dir: DataDirArg,
    #[command(flatten)]
    disk: DiskArg,
    #[command(flatten)]
    store: StoreArg,
    #[command(flatten)]
    read_only: ReadOnlyArg,
    #[command(flatten)]
    serving: ServingArgs,
}

impl DevArgs {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let security = &self.serving.security;
        let env = security.env().await?;
        // The ports come first, so that a start that fails for one leaves no directory behind.
        let broker_port = listen(&env, &self.serving.listen).await?;
        let bound = broker_port.address();
        security.check(bound)?;
        let (access, schemas) = (self.serving.clients.access(security)?, self.serving.registry.open()?);
        let address = from_this_machine(bound);
        let client_address = self.serving.advertise_client.clone().unwrap_or_else(|| address.to_string());
        let kafka = self.serving.kafka.bind_for_dev(&env, security, &client_address).await?;
        let for_kafka = kafka.as_ref().map(|port| format!("\nKafka clients connect to {}.", port.advertise));
        let dir = DataDir::open(&env, &self.data_dir.path, "dev").await?;
        let metadata_port = listen(&env, "127.0.0.1:0").await?;
        let bookie_port = listen(&env, "127.0.0.1:0").await?;

        let seed = metadata_port.address().to_string();
        let peers = [(1, seed.clone())].into();
        let folder = dir.path().join("store");
        let store = self.store.config_with_folder(&folder)?;
        let metadata = MetadataConfig {
            id: 1,
            peers,
            data_dir: dir.path().join("metadata"),
            join: false,
            store: store.clone(),
            read_only: self.read_only.examine(),
            release: Release::current(),
        };
        let bookie = self.disk.config(
            vec![seed.clone()],
            bookie_port.address().to_string(),
            dir.path().join("bookie"),
            store.clone(),
        );
        let bookie = BookieConfig { shared_dir: Some(folder), ..bookie };
        let broker = BrokerConfig {
            default_replicas: 1,
            create_topics: self.serving.new_topics.create_topics.unwrap_or(!self.read_only.read_only),
            ..self.serving.config(vec![seed], address.to_string(), bound, store, access).await?
        };
        let roles = vec![
            metadata_role(env.clone(), metadata, metadata_port),
            bookie_role(env.clone(), bookie, bookie_port),
            broker_role(env, broker, broker_port, kafka, schemas),
        ];
        let scheme = if security.tls_dir.is_some() { "https" } else { "http" };
        let serving = supervise(roles, || {
            announce(format_args!(
                "tidelog dev{READY}{bound} with its data in {}. Try:\n  \
                 curl {scheme}://{address}/v1/topics/orders/messages -d '{{\"key\":\"order-7\",\"body\":\"paid\"}}'\n\
                 The console is at {scheme}://{address}/console/{}",
                dir.path().display(),
                for_kafka.as_deref().unwrap_or_default()
            ));
        });
        self.serving.traces.export_during(serving).await
    }
}
