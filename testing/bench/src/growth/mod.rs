//! `tidelog-bench growth`: each kind of load at one size and at ten times that, on a fresh cluster each time.

mod cases;
mod history;
mod keeping;
mod readers;
mod unused;

use std::fmt;
use std::num::NonZeroU32;
use std::time::Duration;

use clap::{Args, ValueEnum};
use serde::Serialize;
use tidelog_proto::units::parse_duration;
use tokio::runtime::Runtime;

use crate::report::{Report, rounded};

#[derive(Args)]
pub(crate) struct Growth {
    /// What grows [default: all in turn]
    #[arg(value_name = "WHAT")]
    kinds: Vec<Kind>,
    /// How long each load lasts
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "15s")]
    duration: Duration,
    /// Divide every size by this, for a trial
    #[arg(long, value_name = "N", default_value = "1")]
    shrink: NonZeroU32,
}

#[derive(Clone, Copy, Debug, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
enum Kind {
    /// 10, 1,000 and 10,000 that one producer keeps busy
    Partitions,
    /// 100 and 1,000, each with one message in flight
    Connections,
    /// 10 and 100 of one topic, each with a worker
    Subscriptions,
    /// 1,000 and 10,000 on a bookie that is killed and starts again
    Megabytes,
    /// 10 and 100 that follow the catalog
    Brokers,
    /// 1,000 and 10,000 that are created, each with a subscription
    Topics,
    /// From a subscription of 1, 1,000 and 10,000 partitions
    Receives,
    /// Idle ones, on a subscription of 1,000 and 10,000 partitions
    Polls,
    /// Empty ones, on a topic of 1,000 and 10,000 partitions
    Queues,
    /// 10,000 and 100,000 partitions, of which one in a hundred is used
    Idle,
    /// A week of hourly segments, and ten weeks, in 1,000 and 10,000 partitions
    Weeks,
    /// Of 1,000 members, in a cluster of 3, 10 and 100 brokers
    Commits,
    /// 20 and 200 of messages of 8 MiB, at each door
    Readers,
    /// 20,000 and 200,000 that a partition remembers when three messages are tiered
    Ids,
    /// 100 and 1,000 megabytes after a message that is delayed for a year
    Delayed,
}

/// Each with its name and unit.
type Figures = Vec<(&'static str, f64)>;

#[derive(Serialize)]
pub(crate) struct Results(Vec<(Kind, Vec<(u32, Figures)>)>);

impl Growth {
    pub(crate) fn run(self) -> anyhow::Result<Results> {
        let (runtime, mut results) = (Runtime::new()?, Vec::new());
        for &kind in if self.kinds.is_empty() { Kind::value_variants() } else { &self.kinds } {
            let sizes: &[u32] = match kind {
                Kind::Partitions => &[10, 1_000, 10_000],
                Kind::Connections | Kind::Delayed => &[100, 1_000],
                Kind::Subscriptions | Kind::Brokers => &[10, 100],
                Kind::Megabytes | Kind::Topics | Kind::Polls | Kind::Queues | Kind::Weeks => &[1_000, 10_000],
                Kind::Receives => &[1, 1_000, 10_000],
                Kind::Idle => &[10_000, 100_000],
                Kind::Commits => &[3, 10, 100],
                Kind::Readers => &[20, 200],
                Kind::Ids => &[20_000, 200_000],
            };
            let measure = |size: &u32| {
                let size = size.div_ceil(self.shrink.get());
                eprintln!("measuring: {size} {}", kind.name());
                anyhow::Ok((size, runtime.block_on(self.measure(kind, size))?))
            };
            results.push((kind, sizes.iter().map(measure).collect::<Result<_, _>>()?));
        }
        Ok(Results(results))
    }

    async fn measure(&self, kind: Kind, size: u32) -> anyhow::Result<Figures> {
        match kind {
            Kind::Partitions => cases::partitions(size, self.duration).await,
            Kind::Connections => cases::connections(size, self.duration).await,
            Kind::Subscriptions => cases::subscriptions(size, self.duration).await,
            Kind::Megabytes => cases::restart(size).await,
            Kind::Brokers => cases::brokers(size, self.duration).await,
            Kind::Topics => unused::topics(size).await,
            Kind::Receives => unused::receives(size, self.duration).await,
            Kind::Polls => unused::polls(size, self.duration).await,
            Kind::Queues => unused::queues(size).await,
            Kind::Idle => unused::idle(size, self.duration).await,
            Kind::Weeks => history::weeks(size, self.duration).await,
            Kind::Commits => cases::commits(size, 1_000u32.div_ceil(self.shrink.get()), self.duration).await,
            Kind::Readers => readers::readers(size, self.duration).await,
            Kind::Ids => keeping::ids(size).await,
            Kind::Delayed => keeping::delayed(size).await,
        }
    }
}

impl Kind {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Report for Results {}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (kind, sizes) in &self.0 {
            write!(f, "\n{:<56}", kind.name())?;
            sizes.iter().try_for_each(|(size, _)| write!(f, "{size:>10}"))?;
            for (row, (name, _)) in sizes[0].1.iter().enumerate() {
                write!(f, "\n  {name:<54}")?;
                sizes.iter().try_for_each(|(_, figures)| write!(f, "{:>10}", rounded(figures[row].1)))?;
            }
        }
        Ok(())
    }
}
