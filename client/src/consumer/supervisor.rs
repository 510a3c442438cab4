//! A consumer's task: fixes where each partition starts and stops, runs the readers, and watches the topic for them.
//!
//! A long poll on a frozen owner looks like one on a quiet partition, so owners are looked up at intervals for as long
//! as the consumer waits for anything. The same lookups show when the topic grows.

use std::sync::Arc;
use std::time::Duration;

use tidelog_proto::{Error, ErrorCode, Offset, Position, Result};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Chunk, ConsumerOptions, Readers, Source};
use crate::routes::Routes;
use crate::{Client, Partition};

/// The time between lookups is the first, plus the second for each partition.
const LOOKUP_INTERVAL: (Duration, Duration) = (Duration::from_millis(150), Duration::from_micros(100));

/// The same for asking about the ends, when there are too many partitions for long polls.
const ENDS_INTERVAL: (Duration, Duration) = (Duration::from_millis(25), Duration::from_micros(50));

pub(super) struct Supervisor {
    readers: Arc<Readers>,
    running: JoinSet<Result<()>>,
    /// The number of partitions that have been considered for a reader.
    partitions: u32,
}

impl Supervisor {
    /// Also returns how many offsets there are to read, if that is known.
    pub(super) async fn open(
        client: &Client,
        topic: &str,
        options: ConsumerOptions,
        sink: mpsc::UnboundedSender<Result<Chunk>>,
    ) -> Result<(Self, Option<u64>)> {
        let routes = Routes::open(&client.brokers, topic, false).await?;
        let named = options.partitions.iter().flatten().chain(options.resume.keys()).max();
        routes.check_partition(named.copied().unwrap_or(0)).await?;
        let partitions = routes.partitions();
        let wanted = options.partitions.clone().unwrap_or_else(|| (0..partitions).collect());
        let readers = Arc::new(Readers::new(routes, options, sink));
        let options = &readers.options;

        let position_in = |number| options.resume.get(&number).map_or(options.from, |next| Position::Offset(*next));
        // While bookies are down an owner may not know its end, and can serve tiered messages all the same.
        let starts_in_store = |partition: &Partition| match position_in(partition.partition) {
            Position::Earliest | Position::Time(_) => partition.start < partition.tiered_end,
            Position::Offset(next) => (partition.start..partition.tiered_end).contains(&next.0),
            Position::Latest => false,
        };
        let needs_end = |partition: &Partition| {
            wanted.contains(&partition.partition) && (options.until_end || !starts_in_store(partition))
        };
        let described = describe(&readers, needs_end).await?;
        let (mut running, mut total) = (JoinSet::new(), options.until_end.then_some(0));
        for partition in described.iter().filter(|partition| wanted.contains(&partition.partition)) {
            let (number, start, end) =
                (partition.partition, Offset(partition.start), Offset(partition.end.unwrap_or(partition.tiered_end)));
            let position = match position_in(number) {
                Position::Offset(next) if !(start..=end).contains(&next) => {
                    return Err(Error::offset_out_of_range(next, start..end).within(format_args!("partition {number}")));
                }
                Position::Latest => Position::Offset(end),
                // This saves an empty partition its fetch.
                _ if start == end => Position::Offset(end),
                position => position,
            };
            total = match position {
                Position::Offset(next) => total.map(|total| total + (end - next)),
                Position::Earliest => total.map(|total| total + end.0.saturating_sub(start.0)),
                _ => None,
            };
            running.spawn(readers.read(
                Source { partition: number, ..Source::default() },
                position,
                options.until_end.then_some(end),
            ));
        }
        Ok((Self { readers, running, partitions }, total))
    }

    /// Runs until every reader has reached its stop, or one has failed.
    pub(super) async fn run(mut self) {
        let readers = self.readers.clone();
        let mut owners = readers.routes.watch();
        let mut watching = std::pin::pin!(watch_topic(&readers));
        let failure = loop {
            tokio::select! {
                biased;
                Ok(()) = owners.changed() => self.read_new_partitions(),
                Err(error) = &mut watching => break error,
                finished = self.running.join_next() => match finished {
                    Some(Ok(Ok(()))) => {}
                    Some(Ok(Err(error))) => break error,
                    Some(Err(error)) => break Error::new(ErrorCode::Internal, format!("a reader ended: {error}")),
                    None => return,
                },
            }
        };
        drop(readers.sink.send(Err(failure)));
    }

    /// All that is in a new partition came after the consumer started, so it is read from its beginning.
    fn read_new_partitions(&mut self) {
        let Readers { routes, options, .. } = &*self.readers;
        if options.partitions.is_none() && !options.until_end {
            let new = self.partitions..routes.partitions();
            self.partitions = new.end;
            for partition in new {
                self.running.spawn(self.readers.read(
                    Source { partition, ..Source::default() },
                    Position::Earliest,
                    None,
                ));
            }
        }
    }
}

/// The topic's partitions, once the owners of all that are `needed` have told their ends. Tells the readers too.
async fn describe(readers: &Readers, needed: impl Fn(&Partition) -> bool) -> Result<Vec<Partition>> {
    let Routes { brokers, topic: name, topic_id, .. } = &*readers.routes;
    let client = Client { brokers: brokers.clone() };
    let attempt = || async {
        let topic = client.topic(name).await?;
        if topic.id != *topic_id {
            return Err(Error::new(ErrorCode::TopicNotFound, format!("topic {name:?} was deleted while being read")));
        }
        readers.ends.send_if_modified(|ends| raise(ends, &topic.partitions));
        let is_missing = |number: &u32| {
            topic.partitions.get(*number as usize).is_none_or(|known| known.end.is_none() && needed(known))
        };
        match (0..readers.routes.partitions()).find(is_missing) {
            Some(number) => Err(Error::unavailable(format!("partition {number} has no owner that answers"))),
            None => Ok(topic.partitions),
        }
    };
    brokers.retry(readers.options.retry_timeout, ErrorCode::is_transient, attempt).await
}

/// Raises `ends` to those of `partitions`, and says whether any moved.
fn raise(ends: &mut Vec<Offset>, partitions: &[Partition]) -> bool {
    ends.resize(ends.len().max(partitions.len()), Offset(0));
    let mut moved = false;
    for (known, partition) in ends.iter_mut().zip(partitions) {
        moved |= partition.end() > known.0;
        known.0 = known.0.max(partition.end());
    }
    moved
}

/// Keeps the readers' view of their topic fresh. It ends only with an error.
pub(crate) async fn watch_topic(readers: &Readers) -> Result<()> {
    futures::future::try_join(watch_owners(readers), watch_ends(readers)).await.map(drop)
}

async fn watch_owners(readers: &Readers) -> Result<()> {
    loop {
        sleep(LOOKUP_INTERVAL.0 + LOOKUP_INTERVAL.1 * readers.routes.partitions()).await;
        if !readers.are_held_up() {
            readers.routes.refresh();
        }
    }
}

async fn watch_ends(readers: &Readers) -> Result<()> {
    let Readers { routes, options, .. } = readers;
    // The topic may yet outgrow long polls. If it does so only between two looks, readers are left waiting for the ends.
    while options.until_end || (readers.use_long_polls() && readers.ends.receiver_count() == 0) {
        sleep(LOOKUP_INTERVAL.0).await;
    }
    let is_read =
        |partition: &Partition| options.partitions.as_ref().is_none_or(|wanted| wanted.contains(&partition.partition));
    loop {
        sleep(ENDS_INTERVAL.0 + ENDS_INTERVAL.1 * routes.partitions()).await;
        if !readers.are_held_up() {
            describe(readers, is_read).await?;
        }
    }
}
