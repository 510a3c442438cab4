//! Calls about topics and the cluster. Any broker answers them, and each is tried for up to 15 seconds.

use tidelog_proto::wire::v1;
use tidelog_proto::{Offset, Result, SettingsChange, check_name};

use crate::call::{call, present};
use crate::{Client, Cluster, Topic};

/// The answer to [`Client::create_topic`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CreatedTopic {
    /// The topic that exists.
    pub topic: Topic,
    /// False if it was there already, with the same settings.
    pub created: bool,
}

impl Client {
    /// Creates a topic, with defaults for the settings that are absent. Safe to repeat: it fails with
    /// [`TopicExists`](crate::ErrorCode::TopicExists) only if the topic exists with other settings.
    pub async fn create_topic(&self, name: &str, settings: SettingsChange) -> Result<CreatedTopic> {
        check_name("topic", name)?;
        let request = v1::CreateTopicRequest { name: name.to_owned(), settings: Some(settings.into()) };
        let v1::CreateTopicResponse { topic, created } = call!(self, repeatable_write, topics.create_topic(request))?;
        Ok(CreatedTopic { topic: present(topic)?, created })
    }

    /// Describes a topic. A partition's `end` is absent if its owner did not answer in time.
    pub async fn topic(&self, name: &str) -> Result<Topic> {
        self.get_topic(name, false).await
    }

    /// Like [`Client::topic`], with the topic's hottest keys, which takes the broker a few reads.
    pub async fn topic_with_hot_keys(&self, name: &str) -> Result<Topic> {
        self.get_topic(name, true).await
    }

    /// Where a partition's newest `count` messages begin, whatever gaps lie between them.
    pub async fn offset_of_last(&self, topic: &str, partition: u32, count: u64) -> Result<Offset> {
        let from = Some(v1::fetch_request::From::Last(count));
        let request =
            v1::FetchRequest { topic: topic.to_owned(), partition, from, max_messages: 1, ..Default::default() };
        let fetched = call!(self, read, messages.fetch(request))?;
        Ok(Offset(fetched.messages.first().map_or(fetched.next_offset, |first| first.offset)))
    }

    async fn get_topic(&self, name: &str, with_hot_keys: bool) -> Result<Topic> {
        check_name("topic", name)?;
        let request = v1::GetTopicRequest { name: name.to_owned(), with_hot_keys, ..Default::default() };
        present(call!(self, read, topics.get_topic(request))?.topic)
    }

    /// All topics in order of name, with their settings and without their partitions.
    pub async fn topics(&self) -> Result<Vec<Topic>> {
        let (mut topics, mut page_token) = (Vec::new(), String::new());
        loop {
            let request = v1::ListTopicsRequest { page_token };
            let page = call!(self, read, topics.list_topics(request))?;
            topics.extend(page.topics);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(topics);
            }
        }
    }

    /// Changes the settings that are present, and keeps the others. The number of partitions may only grow.
    pub async fn update_topic(&self, name: &str, change: SettingsChange) -> Result<Topic> {
        check_name("topic", name)?;
        let request = v1::UpdateTopicRequest { name: name.to_owned(), settings: Some(change.into()) };
        present(call!(self, repeatable_write, topics.update_topic(request))?.topic)
    }

    /// Has all that a topic holds tiered now, and returns at once. It is done when each partition's `tiered_end` has
    /// reached the `end` that it has in the topic returned.
    pub async fn offload_topic(&self, name: &str) -> Result<Topic> {
        check_name("topic", name)?;
        let request = v1::OffloadTopicRequest { name: name.to_owned() };
        present(call!(self, repeatable_write, topics.offload_topic(request))?.topic)
    }

    /// Describes the cluster. It is degraded if `problems` is not empty.
    pub async fn cluster(&self) -> Result<Cluster> {
        let request = v1::GetClusterRequest {};
        call!(self, read, cluster.get_cluster(request)).inspect(|cluster| self.brokers.learn_all(cluster))
    }
}
