//! Copies topics from another Tidelog or from a Kafka, offset for offset, with their groups' offsets.
//!
//! A mirror keeps nothing of its own. A copied partition's end is where it goes on, and the broker stores a batch only at
//! the offset that the source has it at. So a repeat, a crash or a second mirror never stores anything twice.

mod copier;
mod cut_over;
mod groups;
mod kafka;
mod metrics;
mod running;
mod source;
mod status;

use tidelog_client::Client;
use tidelog_env::Env;
use tidelog_proto::access::Pattern;
use tidelog_proto::{Error, Result};
use tokio::sync::Semaphore;

pub use crate::cut_over::{CutOver, fail_over};
pub use crate::kafka::{KafkaOptions, Login};
pub use crate::metrics::Metrics;
pub use crate::source::Source;
pub use crate::status::{State, Status};

/// So many partitions are read or stored at once. Each holds a few MiB.
const COPIES_AT_ONCE: usize = 16;

/// Which topics are copied, and what the copies are called.
#[derive(Clone, Debug)]
pub struct Selection {
    /// Names at the source, or their prefixes.
    pub topics: Vec<Pattern>,
    /// Goes in front of each copy's name.
    pub prefix: String,
}

impl Selection {
    fn has(&self, name: &str) -> bool {
        self.topics.iter().any(|pattern| pattern.matches(name))
    }

    fn copy_of(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Fails if a topic that is named in full is not among those `found`.
    fn check_found<'a>(&self, found: impl Iterator<Item = &'a str> + Clone, missing: &str) -> Result<()> {
        let is_missing = |name: &String| !name.ends_with('*') && found.clone().all(|found| found != name);
        match self.topics.iter().map(ToString::to_string).find(is_missing) {
            Some(name) => Err(Error::new(tidelog_proto::ErrorCode::TopicNotFound, format!("{missing} {name:?}"))),
            None => Ok(()),
        }
    }
}

/// The two clusters, and what goes from one to the other.
pub struct Mirror {
    env: Env,
    source: Source,
    target: Client,
    selection: Selection,
    /// Whether the two are one, so that copies must not be copied again.
    is_within_one: bool,
    metrics: Metrics,
    turns: Semaphore,
}

impl Mirror {
    /// Fails if either side does not answer, or the source lacks a topic that is named.
    pub async fn new(
        env: &Env,
        source: Source,
        target: Client,
        selection: Selection,
        metrics: Metrics,
    ) -> Result<Self> {
        let is_within_one = source.cluster_id().await? == target.cluster().await?.id;
        if is_within_one && selection.prefix.is_empty() {
            return Err(Error::invalid("the source is the cluster that is copied to; name another, or give --prefix"));
        }
        let turns = Semaphore::new(COPIES_AT_ONCE);
        let mirror = Self { env: env.clone(), source, target, selection, is_within_one, metrics, turns };
        mirror.selection.check_found(mirror.selected().await?.iter().map(String::as_str), "the source has no topic")?;
        Ok(mirror)
    }

    /// The mirrors that match, and whose topic the source has deleted.
    async fn orphans(&self) -> Result<Vec<String>> {
        let (present, cluster) = (self.selected().await?, self.source.cluster_id().await?);
        let is_orphan = |original: &str| self.selection.has(original) && present.iter().all(|name| name != original);
        let copies =
            self.target.topics().await?.into_iter().filter(|topic| topic.mirror_of.ends_with(&format!(" {cluster}")));
        Ok(copies
            .map(|topic| topic.name)
            .filter(|name| name.strip_prefix(&self.selection.prefix).is_some_and(is_orphan))
            .collect())
    }

    /// The source's topics that are to be copied.
    async fn selected(&self) -> Result<Vec<String>> {
        let mut names = self.source.topics().await?;
        names.retain(|name| {
            self.selection.has(name) && !(self.is_within_one && name.starts_with(&self.selection.prefix))
        });
        Ok(names)
    }
}
