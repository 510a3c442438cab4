//! Fetches a member's partitions from their owners, and hands their messages out.
//!
//! One task starts and stops readers as the standing changes. What a stopped reader had fetched is dropped when its turn
//! comes, so the partitions that stay are not touched.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tidelog_env::Task;
use tidelog_proto::{Error, ErrorCode, Offset, Position, Result, StoredMessage};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::standing::{Handout, Place, Standing};
use super::{Received, Shared};
use crate::consumer::{Chunk, Readers, Source, watch_topic};
use crate::routes::Routes;
use crate::{Client, ConsumerOptions};

/// How often a member that has got to its ends asks whether the others have.
const END_POLL: Duration = Duration::from_millis(50);

pub(super) struct Feed {
    shared: Arc<Shared>,
    chunks: mpsc::UnboundedReceiver<Result<Chunk>>,
    current: Option<Chunk>,
    failure: Option<Error>,
    /// With `until_end`, the ends that the partitions had at the start.
    stops: Option<Arc<BTreeMap<Place, Offset>>>,
    /// By place in the member's list.
    pub(super) topic_ids: Vec<u64>,
    _tasks: Vec<Task>,
}

impl Feed {
    pub(super) async fn open(client: &Client, shared: &Arc<Shared>) -> Result<Self> {
        let options = &shared.options;
        let mut reading = ConsumerOptions::default()
            .until_end(options.until_end)
            .prefetch_bytes(options.prefetch_bytes / shared.topics.len().max(1))
            .retry_timeout(options.retry_timeout);
        reading.group.clone_from(&shared.group);
        // The readers' slots bound this channel.
        let (sink, chunks) = mpsc::unbounded_channel();
        let (mut topics, mut tasks, mut stops) = (Vec::new(), Vec::new(), BTreeMap::new());
        for (index, name) in shared.topics.iter().enumerate() {
            let readers = Arc::new(Readers::new(
                Routes::open(&client.brokers, name, false).await?,
                reading.clone(),
                sink.clone(),
            ));
            if options.until_end {
                let ends =
                    client.brokers.retry(options.retry_timeout, ErrorCode::is_transient, || ends(client, name)).await?;
                stops.extend((0..).zip(ends).map(|(partition, end)| ((index, partition), end)));
            }
            topics.push(readers.clone());
            tasks.push(report(&sink, async move { watch_topic(&readers).await }));
        }
        let (stops, topic_ids) =
            (options.until_end.then(|| Arc::new(stops)), topics.iter().map(|t| t.routes.topic_id).collect());
        tasks.push(tidelog_env::spawn(run_readers(shared.clone(), topics, stops.clone(), sink)));
        Ok(Self { shared: shared.clone(), chunks, current: None, failure: None, stops, topic_ids, _tasks: tasks })
    }

    /// Up to `most` messages of one partition, or `None` once the group has got to the stops. Safe to cancel.
    pub(super) async fn next(&mut self, client: &Client, most: usize) -> Result<Option<(Handout, Vec<Received>)>> {
        let shared = self.shared.clone();
        loop {
            tokio::task::coop::consume_budget().await;
            let may_read = |standing: &mut Standing| match self.failure.clone().or_else(|| standing.failure()) {
                Some(failure) => Some(Err(failure)),
                None => standing.has_lease(Instant::now()).then_some(Ok(())),
            };
            shared.when(may_read).await?;
            if self.current.is_some() {
                match self.take(most) {
                    Ok(None) => continue,
                    Err(error) if error.code != ErrorCode::MessagesMissed => return Err(self.fail(error)),
                    taken => return taken,
                }
            }
            let at_stops = async { Some(group_at(client, &shared, self.stops.as_ref()?).await) };
            let chunk = tokio::select! {
                biased;
                Some(chunk) = self.chunks.recv() => chunk,
                failure = shared.when(|standing| standing.failure()) => return Err(failure),
                Some(ended) = at_stops => return ended.map(|()| None),
            };
            self.current = Some(chunk.map_err(|error| self.fail(error))?);
        }
    }

    fn take(&mut self, most: usize) -> Result<Option<(Handout, Vec<Received>)>> {
        let Some(chunk) = &mut self.current else { return Ok(None) };
        let Source { topic: index, partition, serial } = chunk.source;
        let (place, topic) = ((index, partition), &self.shared.topics[index]);
        if !self.shared.standing.lock().is_read_by(place, serial) {
            self.current = None;
            return Ok(None);
        }
        if let Some(missed) = chunk.missed.take() {
            return Err(missed.within(format_args!("topic {topic:?}")));
        }
        let (mut messages, mut next) = (Vec::new(), chunk.offsets.end);
        while let Some(StoredMessage { partition, offset, message }) = chunk.next_message()? {
            messages.push(Received { topic: topic.clone(), partition, offset, message });
            if messages.len() == most {
                next = offset + 1;
                break;
            }
        }
        self.current.take_if(|chunk| next == chunk.offsets.end);
        let handout =
            self.shared.standing.lock().hand_out(place, serial, messages.first().map(|first| first.offset), next);
        Ok(handout.map(|handout| (handout, messages)))
    }

    /// Makes an error final. The link goes on, so that what is finished can still be committed.
    fn fail(&mut self, error: Error) -> Error {
        self.failure.insert(error).clone()
    }
}

/// Runs a task whose error is to reach the application after what has been fetched before.
fn report(
    sink: &mpsc::UnboundedSender<Result<Chunk>>,
    task: impl Future<Output = Result<()>> + Send + 'static,
) -> Task {
    let sink = sink.clone();
    tidelog_env::spawn(async move {
        if let Err(error) = task.await {
            drop(sink.send(Err(error)));
        }
    })
}

async fn run_readers(
    shared: Arc<Shared>,
    topics: Vec<Arc<Readers>>,
    stops: Option<Arc<BTreeMap<Place, Offset>>>,
    sink: mpsc::UnboundedSender<Result<Chunk>>,
) {
    let (mut running, mut version) = (BTreeMap::new(), 0);
    loop {
        let changed = |standing: &mut Standing| {
            let is_new = std::mem::replace(&mut version, standing.readers_version()) != version;
            is_new.then(|| standing.to_read().collect::<Vec<_>>())
        };
        let wanted = shared.when(changed).await;
        let start = |(place @ (index, partition), serial, from): (Place, u64, Offset)| {
            let (readers, stop) = (topics[index].clone(), stops.as_ref().map(|stops| stop_in(stops, place)));
            let source = Source { topic: index, partition, serial };
            report(&sink, async move {
                // The group knows of the partition, so the broker that does not is behind.
                while readers.routes.check_partition(partition).await.is_err() {}
                readers.read(source, Position::Offset(from), stop).await
            })
        };
        running = wanted.into_iter().map(|it| (it.1, running.remove(&it.1).unwrap_or_else(|| start(it)))).collect();
    }
}

/// A partition that the topic has gained since the start was empty then.
fn stop_in(stops: &BTreeMap<Place, Offset>, place: Place) -> Offset {
    stops.get(&place).copied().unwrap_or_default()
}

async fn ends(client: &Client, topic: &str) -> Result<Vec<Offset>> {
    let ends = client.topic(topic).await?.partitions.into_iter().map(|partition| {
        let silent = || Error::unavailable(format!("partition {} has no owner that answers", partition.partition));
        partition.end.map(Offset).ok_or_else(silent)
    });
    ends.collect()
}

/// Completes once the whole group has committed up to `stops`.
async fn group_at(client: &Client, shared: &Shared, stops: &BTreeMap<Place, Offset>) -> Result<()> {
    loop {
        shared.when(|standing| standing.is_handed_out(|place| stop_in(stops, place)).then_some(())).await;
        // A member that was lost gets the same partitions, or others get them, and that shows below.
        drop(shared.commit().await);
        let is_done = |partition: &crate::GroupPartition| {
            let topic = shared.topics.binary_search_by(|topic| (**topic).cmp(&partition.topic));
            topic.ok().is_none_or(|topic| partition.committed >= stop_in(stops, (topic, partition.partition)).0)
        };
        if client.group(&shared.group).await?.partitions.iter().all(is_done) {
            return Ok(());
        }
        sleep(END_POLL).await;
    }
}
