//! All that the cluster shows of itself at one moment, read through its public API.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::fetch_request::From;
use tidelog_proto::{Result, StoredMessage};

use super::spec::Place;
use crate::door::Door;

/// More than a sequence publishes.
const PAGE: u32 = 1_000;

const COMBINATIONS: usize = 500;

#[derive(Clone, Default)]
pub(super) struct Snapshot {
    /// How long the cluster had run when the last of it was read.
    pub(super) uptime: Duration,
    pub(super) topics: BTreeMap<String, Rc<SeenTopic>>,
    pub(super) groups: BTreeMap<String, v1::Group>,
    pub(super) transactions: v1::ListTransactionsResponse,
    /// The redriven messages that were looked for in vain, by topic. No plain reader would miss them.
    pub(super) gone: BTreeSet<(String, Place)>,
}

/// A redriven message: its topic, its place, and the group that it is for, if it is for one.
pub(super) type Returned = (String, Place, Option<String>);

#[derive(Clone)]
pub(super) struct SeenTopic {
    pub(super) description: v1::Topic,
    /// What a plain reader gets of each partition, by offset.
    pub(super) logs: Vec<BTreeMap<u64, StoredMessage>>,
    pub(super) queues: BTreeMap<String, SeenQueue>,
}

#[derive(Clone)]
pub(super) struct SeenQueue {
    pub(super) description: v1::Subscription,
    /// In the order of a peek.
    pub(super) unsettled: Vec<(StoredMessage, v1::Explanation)>,
}

impl Snapshot {
    /// Looks at everything.
    pub(super) async fn take(door: &Door, earlier: &Self) -> Result<Self> {
        let topics: v1::ListTopicsResponse = door.call("Topics/ListTopics", v1::ListTopicsRequest::default()).await?;
        let groups: v1::ListGroupsResponse = door.call("Groups/ListGroups", v1::ListGroupsRequest::default()).await?;
        let (topics, groups) = (topics.topics.iter().map(|it| &it.name), groups.groups.iter().map(|it| &it.name));
        Self::default().with(door, earlier, topics, groups).await
    }

    /// Looks again at one topic and the groups that read it, which is all that most steps change.
    pub(super) async fn retake(&self, door: &Door, topic: &String) -> Result<Self> {
        let groups = self.groups.values().filter(|group| group.topics.contains(topic)).map(|group| &group.name);
        self.clone().with(door, self, [topic].into_iter(), groups).await
    }

    /// The `later` snapshot with each combination of the starts that partitions may have had in between, up to a limit.
    pub(super) fn on_the_way_to(&self, later: &Self) -> Vec<Self> {
        let mut all = vec![later.clone()];
        for (name, topic) in &later.topics {
            let logs = self.topics.get(name).into_iter().flat_map(|earlier| &earlier.logs);
            for (number, (log, described)) in logs.zip(&topic.description.partitions).enumerate() {
                let with_start = |seen: &Self, start| {
                    let mut seen = seen.clone();
                    seen.topics
                        .entry(name.clone())
                        .and_modify(|it| Rc::make_mut(it).description.partitions[number].start = start);
                    seen
                };
                let passed = log.range(..described.start);
                let more = passed.flat_map(|(offset, _)| all.iter().map(move |seen| with_start(seen, *offset)));
                all.extend(Vec::from_iter(more.take(COMBINATIONS - all.len())));
            }
        }
        all
    }

    /// Any subscription can tell whether a message exists. Without one, only its group can.
    pub(super) async fn look_for(&mut self, door: &Door, wanted: Vec<Returned>) -> Result<()> {
        self.gone.clear();
        for (topic, place @ (partition, offset), group) in wanted {
            let Some(seen) = self.topics.get(&topic).filter(|it| (partition as usize) < it.logs.len()) else {
                continue;
            };
            let is_gone = if let Some(subscription) = seen.queues.keys().next().cloned() {
                let request = v1::ExplainRequest { topic: topic.clone(), subscription, partition, offset };
                let answer: v1::ExplainResponse = door.call("Subscriptions/Explain", request).await?;
                answer.explanation.is_some_and(|it| it.state == "removed")
            } else if let Some(group) = group.filter(|name| self.groups.contains_key(name)) {
                let from = Some(From::Offset(offset.max(seen.description.partitions[partition as usize].start)));
                let request = v1::FetchRequest { topic: topic.clone(), partition, from, group, ..Default::default() };
                let page: v1::FetchResponse = door.call("Messages/Fetch", request).await?;
                page.messages.first().is_none_or(|first| first.offset != offset)
            } else {
                false
            };
            self.gone.extend(is_gone.then_some((topic, place)));
        }
        Ok(())
    }

    /// A partition is read again only if it is described in any other way than it was `earlier`.
    async fn with(
        mut self,
        door: &Door,
        earlier: &Self,
        topics: impl Iterator<Item = &String>,
        groups: impl Iterator<Item = &String>,
    ) -> Result<Self> {
        self.transactions = door.call("Transactions/ListTransactions", v1::ListTransactionsRequest::default()).await?;
        for name in topics {
            let earlier = earlier.topics.get(name).map(Rc::as_ref);
            self.topics.insert(name.clone(), SeenTopic::take(door, name, earlier).await?.into());
        }
        for name in groups {
            let request = v1::GetGroupRequest { name: name.clone(), ..Default::default() };
            let answer: v1::GetGroupResponse = door.call("Groups/GetGroup", request).await?;
            self.groups.insert(name.clone(), answer.group.unwrap_or_default());
        }
        Ok(Self { uptime: turmoil::elapsed(), ..self })
    }
}

impl SeenTopic {
    async fn take(door: &Door, name: &str, earlier: Option<&Self>) -> Result<Self> {
        let request = v1::GetTopicRequest { name: name.to_owned(), ..Default::default() };
        let answer: v1::GetTopicResponse = door.call("Topics/GetTopic", request).await?;
        let (description, mut logs, mut queues) = (answer.topic.unwrap_or_default(), Vec::new(), BTreeMap::new());
        for partition in &description.partitions {
            let is_same =
                |it: &&Self| it.description.id == description.id && it.description.partitions.contains(partition);
            logs.push(match earlier.filter(is_same) {
                Some(earlier) => earlier.logs[partition.partition as usize].clone(),
                None => read(door, name, partition).await?,
            });
        }
        let request = v1::ListSubscriptionsRequest { topic: name.to_owned() };
        let listed: v1::ListSubscriptionsResponse = door.call("Subscriptions/ListSubscriptions", request).await?;
        for subscription in listed.subscriptions {
            queues.insert(subscription.name.clone(), SeenQueue::take(door, subscription).await?);
        }
        Ok(Self { description, logs, queues })
    }
}

async fn read(door: &Door, topic: &str, partition: &v1::Partition) -> Result<BTreeMap<u64, StoredMessage>> {
    let (mut messages, mut next) = (BTreeMap::new(), partition.start);
    while next < partition.end() {
        let (topic, from) = (topic.to_owned(), Some(From::Offset(next)));
        let request =
            v1::FetchRequest { topic, partition: partition.partition, from, max_messages: PAGE, ..Default::default() };
        let page: v1::FetchResponse = door.call("Messages/Fetch", request).await?;
        assert!(page.next_offset > next, "a fetch from {next} of {partition:?} does not move on");
        messages.extend(page.messages.into_iter().map(|message| (message.offset, message.into())));
        next = page.next_offset;
    }
    Ok(messages)
}

impl SeenQueue {
    async fn take(door: &Door, v1::Subscription { topic, name, .. }: v1::Subscription) -> Result<Self> {
        let request = v1::GetSubscriptionRequest { topic: topic.clone(), name: name.clone(), with_workers: false };
        let described: v1::GetSubscriptionResponse = door.call("Subscriptions/GetSubscription", request).await?;
        let request = v1::PeekRequest { topic, subscription: name, max_messages: PAGE, ..Default::default() };
        let peeked: v1::PeekResponse = door.call("Subscriptions/Peek", request).await?;
        let parts = |it: v1::Peeked| (it.message.unwrap_or_default().into(), it.explanation.unwrap_or_default());
        let unsettled = peeked.messages.into_iter().map(parts).collect();
        Ok(Self { description: described.subscription.unwrap_or_default(), unsettled })
    }

    pub(super) fn find(&self, (partition, offset): (u32, u64)) -> Option<&(StoredMessage, v1::Explanation)> {
        self.unsettled.iter().find(|(stored, _)| (stored.partition, stored.offset.0) == (partition, offset))
    }
}
