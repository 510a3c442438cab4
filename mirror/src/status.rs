//! How far the copies are behind.

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tidelog_proto::{Error, ErrorCode, Offset, Result};

use crate::{COPIES_AT_ONCE, Mirror};

/// One topic.
#[derive(Debug, Serialize)]
pub struct Status {
    /// The copy's name.
    pub topic: String,
    /// What has become of it.
    pub state: State,
    /// At the source.
    pub partitions: usize,
    /// How many offsets of the source the copy lacks, with those that wait for a transaction. Absent unless it is being copied, or has yet to be.
    pub lag: Option<u64>,
}

/// What the cluster that is copied to has under a copy's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// No topic.
    NotBegun,
    /// This topic's mirror.
    Mirror,
    /// A topic that takes publishes, as after a cut-over.
    Writable,
    /// The mirror of another topic.
    OtherSource,
    /// The mirror of a topic that the source has deleted.
    SourceDeleted,
}

impl Mirror {
    /// Asks both sides, and changes nothing.
    pub async fn status(&self) -> Result<Vec<Status>> {
        let selected = stream::iter(self.selected().await?).map(|topic| self.status_of(topic));
        let mut all: Vec<_> = selected.buffered(COPIES_AT_ONCE).try_collect().await?;
        let orphan = |topic| Status { topic, state: State::SourceDeleted, partitions: 0, lag: None };
        all.extend(self.orphans().await?.into_iter().map(orphan));
        Ok(all)
    }

    async fn status_of(&self, topic: String) -> Result<Status> {
        let (source, topic) = (self.source.open(&topic).await?, self.selection.copy_of(&topic));
        // In this order, a copy that keeps up shows no lag.
        let bounds = source.all_bounds().await?;
        let (state, copies) = match self.target.topic(&topic).await {
            Err(error) if error.code == ErrorCode::TopicNotFound => (State::NotBegun, Vec::new()),
            Err(error) => return Err(error),
            Ok(copy) if copy.mirror_of == source.identity => (State::Mirror, copy.partitions),
            Ok(copy) => (if copy.mirror_of.is_empty() { State::Writable } else { State::OtherSource }, Vec::new()),
        };
        let mut lag = 0;
        for (number, bounds) in bounds.iter().enumerate() {
            let silent = || Error::unavailable(format!("partition {number} of topic {topic:?} does not answer"));
            let end = copies.get(number).map_or(Some(0), |copy| copy.end).ok_or_else(silent)?;
            lag += bounds.lag(Offset(end));
        }
        let lag = matches!(state, State::NotBegun | State::Mirror).then_some(lag);
        Ok(Status { topic, state, partitions: bounds.len(), lag })
    }
}
