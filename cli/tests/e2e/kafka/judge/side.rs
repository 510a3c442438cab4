//! Kafka or Tidelog: the way to it, its dice, and what it has chosen for itself.

use std::collections::BTreeMap;
use std::fmt::Debug;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    DescribeConfigsRequest, FindCoordinatorRequest, IncrementalAlterConfigsRequest, InitProducerIdRequest,
    MetadataRequest, OffsetDeleteRequest, TopicName,
};
use kafka_protocol::protocol::{Message, Request};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use uuid::Uuid;

use super::fields::{self, Fields};
use crate::harness::wait_until;
use crate::kafka::wire::{Wire, text};

pub(super) const TOPIC: i8 = 2;

/// A topic that is changed only in order to see the change arrive.
const BARRIER: &str = "barrier";

pub(super) type Step = fn(&mut Side);

pub(super) struct Exchange {
    pub(super) request: String,
    pub(super) fields: Fields,
}

pub(super) struct Side {
    wire: Wire,
    dice: StdRng,
    /// Makes the names of this step's seed, and of this step.
    pub(super) seed: u64,
    pub(super) step: usize,
    /// Those of the topics that exist, or did last.
    ids: BTreeMap<TopicName, Uuid>,
    leader_epochs: BTreeMap<(TopicName, i32), i32>,
    /// What this side has made up, and the word that stands for it on both.
    aliases: BTreeMap<String, String>,
    /// Where each producer has got to in each partition.
    pub(super) sequences: BTreeMap<(Uuid, i32, u64), u32>,
    exchanges: Vec<Exchange>,
    barriers: u64,
}

impl Side {
    pub(super) fn new(wire: Wire) -> Self {
        let (ids, leader_epochs, aliases, sequences, exchanges) = Default::default();
        let mut side = Self {
            wire,
            dice: StdRng::seed_from_u64(0),
            seed: 0,
            step: 0,
            ids,
            leader_epochs,
            aliases,
            sequences,
            exchanges,
            barriers: 0,
        };
        let barrier = MetadataRequest::default()
            .with_topics(Some(vec![MetadataRequestTopic::default().with_name(Some(text(BARRIER)))]));
        wait_until("a first topic", || side.aside(13, &barrier).topics[0].error_code == 0);
        wait_until("a coordinator", || {
            side.aside(3, &FindCoordinatorRequest::default().with_key(text(BARRIER)));
            side.aside(0, &OffsetDeleteRequest::default().with_group_id(text(BARRIER))).error_code == 69
        });
        let producer = InitProducerIdRequest::default().with_transactional_id(None);
        wait_until("producer ids", || side.aside(0, &producer).error_code == 0);
        side
    }

    pub(super) fn play(&mut self, seed: u64, step: usize, steps: &[Step]) -> Vec<Exchange> {
        (self.dice, self.seed, self.step) = (StdRng::seed_from_u64(seed << 32 | step as u64), seed, step);
        self.pick(steps)(self);
        std::mem::take(&mut self.exchanges)
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.dice).unwrap()
    }

    pub(super) fn one_in(&mut self, odds: u32) -> bool {
        self.dice.random_ratio(1, odds)
    }

    /// `usual`, but now and then one of `odd`.
    pub(super) fn mostly<T: Copy>(&mut self, usual: T, odd: &[T]) -> T {
        let odd = self.pick(odd);
        if self.one_in(8) { odd } else { usual }
    }

    /// The latest, or any.
    pub(super) fn version<R: Message>(&mut self) -> i16 {
        let any = self.dice.random_range(R::VERSIONS.min..=R::VERSIONS.max);
        self.pick(&[any, any, R::VERSIONS.max])
    }

    pub(super) fn topic(&mut self) -> TopicName {
        let usual = self.pick(&["a", "b", "c"]);
        text(&format!("{}-{}", self.mostly(usual, &["never", "no topic"]), self.seed))
    }

    pub(super) fn partition(&mut self) -> i32 {
        let usual = self.pick(&[0, 0, 1]);
        self.mostly(usual, &[-1, 9])
    }

    pub(super) fn id(&self, topic: &TopicName) -> Uuid {
        self.ids.get(topic).copied().unwrap_or(Uuid::from_u128(77))
    }

    /// The one that a client may name: mostly none, or the partition's.
    pub(super) fn leader_epoch(&mut self, topic: &TopicName, partition: i32) -> i32 {
        let usual = self.pick(&[-1, self.leader_epochs.get(&(topic.clone(), partition)).copied().unwrap_or(0)]);
        self.mostly(usual, &[50])
    }

    pub(super) fn alias(&mut self, made_up: impl ToString, word: impl ToString) {
        self.aliases.insert(made_up.to_string(), word.to_string());
    }

    /// A call whose answer is not judged.
    pub(super) fn aside<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.wire.call(version, request)
    }

    pub(super) fn call<R: Request<Response: Debug> + Debug>(&mut self, version: i16, request: &R) -> R::Response {
        let response = self.aside(version, request);
        self.note(version, request, &response);
        response
    }

    /// A call that may change topics. Kafka answers before its broker has heard of the change.
    pub(super) fn change<R: Request<Response: Debug> + Debug>(&mut self, version: i16, request: &R) {
        let response = self.aside(version, request);
        // The second has arrived only after all that belongs to the first has been carried out.
        (0..2).for_each(|_| self.pass_barrier());
        for topic in self.aside(13, &MetadataRequest::default().with_topics(None)).topics {
            let name = topic.name.unwrap();
            self.alias(topic.topic_id, format!("the id of {}", name.as_str()));
            self.leader_epochs
                .extend(topic.partitions.iter().map(|it| ((name.clone(), it.partition_index), it.leader_epoch)));
            self.ids.insert(name, topic.topic_id);
        }
        self.note(version, request, &response);
    }

    pub(super) fn note(&mut self, version: i16, request: &impl Debug, response: &impl Debug) {
        let aliased =
            self.aliases.iter().fold(format!("{response:#?}"), |text, (made_up, word)| text.replace(made_up, word));
        let request = format!("version {version} of {request:?}").replace(", unknown_tagged_fields: {}", "");
        self.exchanges.push(Exchange { request, fields: fields::of(&aliased) });
    }

    fn pass_barrier(&mut self) {
        self.barriers += 1;
        let (name, value) = ("flush.ms", Some(text(&self.barriers.to_string())));
        let config = AlterableConfig::default().with_name(text(name)).with_value(value.clone());
        let resource = AlterConfigsResource::default().with_resource_type(TOPIC).with_resource_name(text(BARRIER));
        self.aside(
            1,
            &IncrementalAlterConfigsRequest::default().with_resources(vec![resource.with_configs(vec![config])]),
        );
        let resource = DescribeConfigsResource::default().with_resource_type(TOPIC).with_resource_name(text(BARRIER));
        let asking = DescribeConfigsRequest::default()
            .with_resources(vec![resource.with_configuration_keys(Some(vec![text(name)]))]);
        wait_until("a change to arrive", || {
            (0..20).any(|_| self.aside(4, &asking).results[0].configs[0].value == value)
        });
    }
}
