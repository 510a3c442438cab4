//! The flags that say which topics a broker creates, how, and how long it keeps deleted ones.

use std::time::Duration;

use clap::Args;
use tidelog_proto::units::{duration_within, parse_duration};
use tidelog_proto::{TopicSettings, limits};

#[derive(Args, Clone, Default)]
pub(crate) struct NewTopicsArgs {
    /// Create a topic that is missing when it is first published to [default: only under `tidelog dev`]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(super) create_topics: Option<bool>,
    /// The partitions of a topic that is created without naming a number [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(limits::PARTITIONS)))]
    pub(super) default_partitions: Option<u32>,
    /// How long a deleted topic or subscription can be restored; 0s erases it at once [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = parse_keep)]
    pub(super) keep_deleted: Option<Duration>,
}

impl NewTopicsArgs {
    /// The same for a broker that is started as a child.
    pub(crate) fn flags(&self) -> Vec<String> {
        let creates = self.create_topics.map(|creates| format!("--create-topics={creates}"));
        creates
            .into_iter()
            .chain(self.default_partitions.map(|count| format!("--default-partitions={count}")))
            .chain(self.keep_deleted.map(|time| format!("--keep-deleted={}ms", time.as_millis())))
            .collect()
    }
}

fn parse_keep(text: &str) -> tidelog_proto::Result<Duration> {
    duration_within("keep-deleted", parse_duration(text)?, Duration::ZERO..=TopicSettings::LONGEST)
}
