//! Looks topics up, and creates them.

use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::{Catalog, Command, Outcome, Topic};
use tidelog_proto::{Error, Result, TopicSettings, check_name};
use tokio::time::timeout;

use super::Router;

/// How long a request waits to learn whether a topic that this broker does not know has just been created.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(2);

impl Router {
    /// The topic called `name`.
    pub(crate) async fn topic(&self, name: &str) -> Result<Arc<Topic>> {
        self.topic_that(name, |_| true).await
    }

    /// The topic called `name`, looked up a second time, in a catalog that is sure to be current, unless it `fits`.
    pub(crate) async fn topic_that(&self, name: &str, fits: impl Fn(&Topic) -> bool) -> Result<Arc<Topic>> {
        if let Some(topic) = self.catalog().topic_named(name).filter(|topic| fits(topic)) {
            return Ok(topic.clone());
        }
        check_name("topic", name)?;
        let current = timeout(LOOKUP_PATIENCE, self.metadata().sync()).await.map_err(|_| {
            Error::unavailable(format!(
                "cannot look up topic {name:?}: the metadata service does not answer; try again"
            ))
        })?;
        named(&*current?, name)
    }

    /// Creates a topic, and tells whether this call did that or it was there already.
    pub(crate) async fn create_topic(&self, name: &str, settings: TopicSettings) -> Result<(Arc<Topic>, bool)> {
        let command = Command::CreateTopic { name: name.to_owned(), settings, token: self.env().random.next_u64() };
        let outcome = self.metadata().propose(command).await?;
        Ok((named(&self.catalog(), name)?, outcome == Outcome::Done))
    }
}

fn named(catalog: &Catalog, name: &str) -> Result<Arc<Topic>> {
    catalog.topic_named(name).cloned().ok_or_else(|| Error::topic_not_found(name))
}
