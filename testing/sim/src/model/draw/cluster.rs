//! Tokens, descriptions, restarts, changes to the nodes, and disasters.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidelog_metadata::{COORDINATORS, Catalog, Deferral, MetadataClient, Upkeep};
use tidelog_proto::access::Right;
use tidelog_proto::duration_to_wire;
use tidelog_proto::wire::v1;
use tidelog_test_disk::MemoryDisk;
use tokio::time::sleep;

use crate::cluster::until;
use crate::model::coverage::RECOVER;
use crate::model::spec::Aftermath;
use crate::model::{Model, Sequence};
use crate::node::Role;

const TOKENS: [&str; 3] = ["shop", "billing", "team"];

/// Overlaps, and but for the first lifetimes.
const TIMES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(5), Duration::from_secs(24 * 3600)];

/// After a change of topics, the bucket has a snapshot of the catalog within this time.
const SNAPSHOT_WITHIN: Duration = Duration::from_millis(4_500);

impl Sequence {
    pub(super) async fn create_token(&mut self) -> Result<()> {
        let grant = |_| v1::Grant {
            right: self.dice.pick(&[Right::Monitor, Right::Produce, Right::Consume, Right::Admin]).into(),
            topics: self.dice.pick(&["*", "a*", "a", "b"]).to_owned(),
        };
        let settings = Some(v1::TokenSettings {
            grants: (0..self.dice.between(1..=3)).map(grant).collect(),
            consumers: Vec::from_iter(self.maybe(4, &["x", "g*"]).map(str::to_owned)),
            // Well above what a sequence asks for, since the model knows no rates.
            max_requests: self.dice.pick(&[0, 10_000]),
            max_bytes: self.dice.pick(&[0, 1 << 30]),
            transactional_ids: self.some_of(["t-*", "u"].map(str::to_owned)),
            lifetime: self.maybe(3, &TIMES[1..]).map(duration_to_wire),
            claims: Vec::from_iter(self.maybe(8, &["groups=a".to_owned()])),
            certificates: Vec::from_iter(self.maybe(8, &["a.internal".to_owned()])),
        });
        let request = v1::CreateTokenRequest { name: self.dice.pick(&TOKENS).to_owned(), settings };
        let created = self.call("Tokens/CreateToken", request, Model::create_token).await;
        self.memory.secrets.extend(created.ok().map(|created| created.secret).filter(|secret| !secret.is_empty()));
        Ok(())
    }

    pub(super) async fn rotate_token(&mut self) -> Result<()> {
        // The stream would end with the secret that it was opened with.
        self.close_temporaries().await?;
        let request =
            v1::RotateTokenRequest { name: self.any_token(), overlap: self.maybe(1, &TIMES).map(duration_to_wire) };
        let rotated = self.call("Tokens/RotateToken", request, Model::rotate_token).await;
        self.memory.secrets.extend(rotated.map(|rotated| rotated.secret));
        Ok(())
    }

    fn any_token(&self) -> String {
        let made = self.maybe(1, &Vec::from_iter(self.model.tokens.values().map(|token| token.name.clone())));
        made.unwrap_or_else(|| TOKENS[0].to_owned())
    }

    pub(super) async fn revoke_token(&mut self) -> Result<()> {
        // The stream would end with the token that it was opened with.
        self.close_temporaries().await?;
        let request = v1::RevokeTokenRequest { name: self.any_token() };
        drop(self.call("Tokens/RevokeToken", request, Model::revoke_token).await);
        Ok(())
    }

    /// Some of the calls that only describe, most often with a token.
    pub(super) async fn look(&mut self) -> Result<()> {
        self.caller = self.maybe(2, &self.memory.secrets).or(self.caller.take());
        for choice in self.some_of(0..12) {
            let (topic, name) = self.any_queue(|_| true).unwrap_or_else(|| (self.any_topic(), "x".to_owned()));
            let [without_ends, for_publishing, with_hot_keys, only_this_broker] = [(); 4].map(|()| self.dice.one_in(2));
            match choice {
                0 => drop(self.call("Topics/ListTopics", Default::default(), Model::list_topics).await),
                1 => drop(self.call("Groups/ListGroups", Default::default(), Model::list_groups).await),
                2 => drop(self.call("Tokens/ListTokens", Default::default(), Model::list_tokens).await),
                3 => drop(self.call("Tokens/GetCaller", Default::default(), Model::get_caller).await),
                4 => drop(self.call("Cluster/GetCluster", Default::default(), Model::get_cluster).await),
                5 => drop(
                    self.call("Cluster/GetTraffic", v1::GetTrafficRequest { only_this_broker }, Model::get_traffic)
                        .await,
                ),
                6 => {
                    let request = v1::GetTopicRequest {
                        name: topic,
                        without_ends,
                        for_publishing,
                        with_hot_keys,
                        zone: self.any_zone(),
                    };
                    drop(self.call("Topics/GetTopic", request, Model::get_topic).await);
                }
                7 => {
                    let request = v1::GetGroupRequest { name: self.any_group(), topic };
                    drop(self.call("Groups/GetGroup", request, Model::get_group).await);
                }
                8 => {
                    let request = v1::ListSubscriptionsRequest { topic };
                    drop(self.call("Subscriptions/ListSubscriptions", request, Model::list_subscriptions).await);
                }
                9 => {
                    let request = v1::GetSubscriptionRequest { topic, name, with_workers: !self.dice.one_in(4) };
                    drop(self.call("Subscriptions/GetSubscription", request, Model::get_subscription).await);
                }
                10 => drop(self.call("Tokens/GetAccessKey", Default::default(), Model::get_access_key).await),
                _ => {
                    let request = v1::ReopenTopicRequest { topic, ..Default::default() };
                    drop(self.call("Cluster/ReopenTopic", request, Model::reopen_sound_topic).await);
                }
            }
        }
        Ok(())
    }

    pub(super) async fn restart(&mut self) -> Result<()> {
        self.close_temporaries().await?;
        let (machine, one) = (self.machine.clone(), self.maybe(3, self.machine.nodes()));
        let is_of_all = one.is_none();
        let loses_power = is_of_all && self.dice.one_in(2);
        let line = match &one {
            Some(node) => format!("{} is stopped and started", node.host),
            None => format!("every node {}, and is started", if loses_power { "loses power" } else { "is killed" }),
        };
        self.expect(line, move |model| {
            model.restart(is_of_all);
            Ok(())
        });
        match one {
            Some(node) => machine.restart(&node).await?,
            None => {
                machine.crash().await;
                machine.nodes().iter().filter(|_| loses_power).for_each(|node| node.disk.crash());
                machine.start().await?;
            }
        }
        self.until_all_are_served().await
    }

    /// A new cluster records its store a moment after it is ready.
    pub(crate) async fn until_store_is_recorded(&self) -> Result<()> {
        let is_recorded = async || {
            let status = self.machine.door().call("Cluster/GetCluster", v1::GetClusterRequest {}).await;
            status.is_ok_and(|it: v1::GetClusterResponse| it.store.is_some() == self.machine.shape.has_store)
        };
        until("the cluster has its store", is_recorded).await
    }

    /// The node of `role` that is up at each address.
    async fn running(&self, role: v1::Role) -> Result<Vec<v1::Node>> {
        let status: v1::GetClusterResponse =
            self.machine.door().call("Cluster/GetCluster", v1::GetClusterRequest {}).await?;
        Ok(status.nodes.into_iter().filter(|node| node.role() == role && node.state == "up").collect())
    }

    /// Waits until the cluster knows of the brokers that run, and of no others, and they own all partitions.
    async fn until_all_are_served(&self) -> Result<()> {
        let is_served = async || {
            let status = self.machine.door().call("Cluster/GetCluster", v1::GetClusterRequest {}).await;
            status.is_ok_and(|v1::GetClusterResponse { nodes, partitions, .. }| {
                let up = |role| nodes.iter().filter(move |node| node.role() == role && node.state == "up");
                let counts = [v1::Role::Broker, v1::Role::Bookie].map(|role| up(role).count() as u64);
                counts == [self.machine.shape.brokers, self.machine.shape.bookies]
                    && up(v1::Role::Broker).map(|node| node.partitions).sum::<u32>() == partitions
                    && nodes.iter().any(|node| node.state == "leader")
            })
        };
        until("every partition has an owner", is_served).await
    }

    pub(super) async fn drain(&mut self) -> Result<()> {
        let broker = self.dice.pick(&self.running(v1::Role::Broker).await?).id;
        for undo in [false, true] {
            let request = v1::DrainBrokerRequest { broker: broker.clone(), undo };
            drop(self.call("Cluster/DrainBroker", request, Model::drain).await);
            sleep(self.dice.millis(0..=300)).await;
        }
        Ok(())
    }

    pub(super) async fn decommission(&mut self) -> Result<()> {
        self.erase_all().await?;
        let bookie = self.dice.pick(&self.running(v1::Role::Bookie).await?).id;
        for undo in [false, true] {
            let request = v1::DecommissionBookieRequest { bookie: bookie.clone(), undo };
            drop(self.call("Cluster/DecommissionBookie", request, Model::decommission).await);
            sleep(self.dice.millis(0..=300)).await;
        }
        Ok(())
    }

    pub(super) async fn replace_metadata_node(&mut self) -> Result<()> {
        if self.machine.shape.metadata_nodes > 1 && self.dice.one_in(2) {
            let node = self.dice.pick(&self.machine.all(Role::Metadata));
            self.machine.start_empty(&node).await?;
            let request = v1::ReplaceMetadataNodeRequest {
                member: node.address(),
                new_id: node.number,
                new_address: node.address(),
            };
            self.caller = None;
            drop(self.call("Cluster/ReplaceMetadataNode", request, Model::replace_metadata_node).await);
            self.until_all_are_served().await?;
        }
        Ok(())
    }

    /// Every bookie comes back empty, and every topic is reopened.
    pub(super) async fn lose_bookies(&mut self) -> Result<()> {
        self.erase_all().await?;
        self.close_temporaries().await?;
        self.end_transactions(|_, _| true).await?;
        self.story.push("       every bookie loses its disk".into());
        self.machine.crash().await;
        self.machine.all(Role::Bookie).iter().for_each(|bookie| bookie.disk.wipe());
        self.machine.start().await?;
        self.until_all_are_served().await?;
        let (mut aftermath, method) = (self.aftermath(&*self.catalog().await?)?, "Cluster/ReopenTopic");
        let coordinators = self.catalog().await?.coordinators().map(|topic| topic.name.clone());
        for topic in self.model.topics.keys().chain(&coordinators) {
            let mut request = v1::ReopenTopicRequest { topic: topic.clone(), ..Default::default() };
            let stated: v1::ReopenTopicResponse = self.machine.door().call(method, request.clone()).await?;
            request.accept = stated.statement;
            self.api.note(method, &request, &mut self.drawn);
            let accepted: v1::ReopenTopicResponse = self.machine.door().call(method, request).await?;
            ensure!(accepted.losses == stated.losses, "{accepted:?} is not what was stated");
            for v1::Loss { partition, start, end, .. } in stated.losses.into_iter().filter(|_| topic != COORDINATORS) {
                aftermath.lost.push(((topic.clone(), partition), start..end.unwrap_or(u64::MAX)));
                aftermath.ends.extend(end.is_none().then(|| ((topic.clone(), partition), start + Upkeep::JUMP)));
            }
        }
        self.survive(aftermath)
    }

    /// Only the bucket is left, and a new cluster is recovered from it.
    pub(super) async fn lose_everything(&mut self) -> Result<()> {
        if !self.machine.shape.has_store {
            return Ok(());
        }
        self.close_temporaries().await?;
        self.erase_all().await?;
        self.end_transactions(|_, _| true).await?;
        // What has changed in the last minute comes back only with a snapshot, also what the cluster has done unasked.
        loop {
            self.bring_snapshot_about().await?;
            let before = self.model.to_string();
            self.pass(SNAPSHOT_WITHIN).await?;
            self.come_to_rest().await?;
            if self.model.to_string() == before {
                break;
            }
        }

        self.story.push("       every node loses its disk".into());
        self.machine.crash().await;
        for node in self.machine.nodes() {
            node.disk.wipe();
            node.joins.set(false);
        }
        let (env, store) = (self.machine.env(&MemoryDisk::new(0)), &self.machine.store);
        let (snapshot, _) = tidelog_metadata::Snapshot::newest(store).await?;
        let mut aftermath =
            Aftermath { is_recovery: true, ..self.aftermath(&snapshot.context("no snapshot")?.catalog)? };
        let restored = bookkeeper_lite::restore(&env, store).await?;
        restored.commit(&env, store).await?;
        for partition in restored.partitions {
            let (key, untiered) =
                ((partition.topic, partition.number), partition.offsets.end.0..partition.resumes_at.0);
            let lost = partition.lost.iter().map(|lost| lost.start.0..lost.end.0).chain([untiered]);
            aftermath.lost.extend(lost.map(|lost| (key.clone(), lost)));
            aftermath.ends.insert(key, partition.resumes_at.0);
        }
        self.machine.start().await?;
        self.until_all_are_served().await?;
        self.drawn.insert(RECOVER.to_owned());
        self.survive(aftermath)
    }

    async fn bring_snapshot_about(&mut self) -> Result<()> {
        let (name, settings) =
            ("nudge".to_owned(), Some(v1::TopicSettings { replicas: Some(1), ..Default::default() }));
        self.caller = None;
        if self.model.topics.contains_key(&name) {
            self.call("Topics/DeleteTopic", v1::DeleteTopicRequest { name, erase: true }, Model::delete_topic).await?;
        } else {
            self.call("Topics/CreateTopic", v1::CreateTopicRequest { name, settings }, Model::create_topic).await?;
        }
        self.come_to_rest().await
    }

    async fn catalog(&self) -> Result<Arc<Catalog>> {
        let env = self.machine.env(&MemoryDisk::new(0));
        Ok(MetadataClient::connect(&env, &self.machine.shape.metadata_addresses()).await?.sync().await?)
    }

    /// How far back each subscription goes is the product's choice, and the one thing that the API does not tell.
    fn aftermath(&self, catalog: &Catalog) -> Result<Aftermath> {
        let mut aftermath = Aftermath::default();
        for (topic, name, _) in self.model.queues() {
            let known = catalog.topic_named(topic).with_context(|| format!("topic {topic} has gone"))?;
            let id = catalog.subscription_named(known.id, name).with_context(|| format!("{name} has gone"))?.key.1;
            let floors = (0..).zip(&known.partitions).map(|(number, it)| (number, catalog.passed(*it, id).0));
            aftermath.floors.insert((topic.clone(), name.clone()), floors.collect());
            let deferred = aftermath.deferred.entry((topic.clone(), name.clone())).or_default();
            for partition in known.partitions.iter().filter_map(|it| catalog.partition(*it)) {
                let Some(Deferral { end, offsets }) = partition.upkeep.deferrals.get(&id) else { continue };
                let floor = catalog.floor(partition.id, id).offset;
                let offsets = offsets.iter().flat_map(|range| range.start.max(floor).0..range.end.min(*end).0);
                deferred.extend(offsets.map(|offset| (partition.number, offset)));
            }
        }
        Ok(aftermath)
    }

    fn survive(&mut self, aftermath: Aftermath) -> Result<()> {
        self.memory.disasters += 1;
        self.expect(format!("{aftermath:?}"), move |model| model.survive(&aftermath));
        Ok(())
    }
}
