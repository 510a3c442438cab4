//! Looks topics up, and creates them.

use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::{Catalog, Command, KafkaEdit, Outcome, Topic};
use tidelog_proto::{Error, ErrorCode, Release, Result, TopicSettings, check_name};
use tokio::time::timeout;

use super::Router;

/// How long a request waits to learn what a name stands for now.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(2);

impl Router {
    /// The topic called `name`.
    pub(crate) async fn topic(&self, name: &str) -> Result<Arc<Topic>> {
        self.topic_that(name, |_| true).await
    }

    /// The same, in a catalog that is sure to be current. For a call that needs metadata anyway.
    pub(crate) async fn current_topic(&self, name: &str) -> Result<Arc<Topic>> {
        self.topic_that(name, |_| false).await
    }

    /// The topic called `name`, looked up a second time, in a catalog that is sure to be current, unless it `fits`.
    pub(crate) async fn topic_that(&self, name: &str, fits: impl Fn(&Topic) -> bool) -> Result<Arc<Topic>> {
        if let Some(topic) = self.catalog().topic_named(name).filter(|topic| fits(topic)) {
            return Ok(topic.clone());
        }
        check_name("topic", name)?;
        named(&*self.current_catalog().await?, name)
    }

    /// A catalog with every change that was made before this call.
    pub(crate) async fn current_catalog(&self) -> Result<Arc<Catalog>> {
        let silent = |_| Error::unavailable("cannot look up a name: the metadata service does not answer; try again");
        Ok(timeout(LOOKUP_PATIENCE, self.metadata().sync()).await.map_err(silent)??)
    }

    /// A broker that is behind may take a name for that of something deleted, and learn of the deletion on the way. If
    /// the name stands for another by now, the caller is told to try again, and not that there is none.
    pub(crate) async fn unless_replaced<T>(
        &self,
        outcome: Result<T>,
        is_replaced: impl FnOnce(&Catalog) -> bool,
    ) -> Result<T> {
        match outcome {
            Err(gone) if matches!(gone.code, ErrorCode::TopicNotFound | ErrorCode::SubscriptionNotFound) => {
                let again = Error::unavailable(format!("{}; the name is in use again, so try again", gone.message));
                Err(if is_replaced(&*Box::pin(self.current_catalog()).await?) { again } else { gone })
            }
            outcome => outcome,
        }
    }

    /// The same for a call that has looked `topic` up by its name.
    pub(crate) async fn unless_topic_replaced<T>(&self, outcome: Result<T>, topic: &Topic) -> Result<T> {
        self.unless_replaced(outcome, |now| now.topic_named(&topic.name).is_some_and(|now| now.id != topic.id)).await
    }

    /// Refuses `what` while some node may be of the first release, which would drop it or fail on it.
    pub(crate) fn require_format_2(&self, what: &str) -> Result<()> {
        if self.catalog().format() >= Release::FORMAT_2 {
            return Ok(());
        }
        Err(Error::new(
            ErrorCode::Conflict,
            format!("{what} has to wait until every node of the cluster has been upgraded"),
        ))
    }

    /// Creates a topic, and tells whether this call did that or it was there already.
    pub(crate) async fn create_topic(&self, name: &str, settings: TopicSettings) -> Result<(Arc<Topic>, bool)> {
        self.create_topic_with(name, settings, KafkaEdit::default()).await
    }

    /// The same, with the settings as a Kafka client has written them.
    pub(crate) async fn create_topic_with(
        &self,
        name: &str,
        settings: TopicSettings,
        kafka: KafkaEdit,
    ) -> Result<(Arc<Topic>, bool)> {
        if !settings.fit_format_1() {
            self.require_format_2("such a setting")?;
        }
        let token = self.env().random.next_u64();
        let command = Command::CreateTopic { name: name.to_owned(), settings, token, kafka };
        let outcome = self.metadata().propose(command).await?;
        Ok((named(&self.catalog(), name)?, outcome == Outcome::Done))
    }
}

/// For a topic that was found, and has gone since.
pub(crate) fn deleted(topic: &str) -> Error {
    Error::new(ErrorCode::TopicNotFound, format!("topic {topic:?} has been deleted"))
}

fn named(catalog: &Catalog, name: &str) -> Result<Arc<Topic>> {
    catalog.topic_named(name).cloned().ok_or_else(|| Error::topic_not_found(name))
}
