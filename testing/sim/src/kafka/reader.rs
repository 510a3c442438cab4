//! A consumer outside any group.

use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use tidelog_checker::Log;
use tidelog_proto::batch::Batch;
use tidelog_proto::{Offset, StoredBatch};

use super::wire::{Wire, text};
use crate::cluster::Cluster;

/// One answer to a fetch.
#[derive(Debug, Default)]
pub(crate) struct Page {
    /// Offsets and bodies.
    pub(crate) messages: Vec<(u64, Bytes)>,
    pub(crate) markers: usize,
    /// Where to go on.
    pub(crate) next: u64,
}

pub(crate) struct KafkaReader<'a> {
    wire: Wire<'a>,
    reads_committed: bool,
}

impl<'a> KafkaReader<'a> {
    /// With `isolation.level=read_committed`.
    pub(crate) fn new(cluster: &'a Cluster) -> Self {
        Self { wire: Wire::new(cluster), reads_committed: true }
    }

    pub(crate) fn uncommitted(cluster: &'a Cluster) -> Self {
        Self { reads_committed: false, ..Self::new(cluster) }
    }

    /// Returns `None` where a stock client would try again.
    pub(crate) async fn fetch(&mut self, log: Log, from: u64, wait: Duration) -> Result<Option<Page>> {
        let asked = FetchPartition::default().with_partition(log.partition as i32).with_fetch_offset(from as i64);
        let asked = vec![asked.with_partition_max_bytes(1 << 20)];
        let request = FetchRequest::default()
            .with_isolation_level(self.reads_committed.into())
            .with_max_wait_ms(wait.as_millis() as i32)
            .with_min_bytes(1)
            .with_topics(vec![FetchTopic::default().with_topic(text(log.topic)).with_partitions(asked)]);
        let Ok(leader) = self.wire.leader(log.topic, log.partition as i32).await else { return Ok(None) };
        let Ok(mut answer) = self.wire.call(&leader, 12, &request).await else { return Ok(None) };
        let answer = answer.responses.remove(0).partitions.remove(0);
        if let Some(error) = ResponseError::try_from_code(answer.error_code) {
            ensure!(error.is_retriable(), "a Kafka consumer at offset {from} of {log} would give up on {error}");
            return Ok(None);
        }

        let (mut page, mut records) = (Page { next: from, ..Page::default() }, answer.records.unwrap_or_default());
        let end = if self.reads_committed { answer.last_stable_offset } else { answer.high_watermark };
        while !records.is_empty() {
            let stored = take_batch(&mut records)?;
            page.next = stored.next_offset().0;
            ensure!(page.next as i64 <= end, "a batch of {log} lies past the end that its reader is told");
            if stored.batch.is_marker() {
                page.markers += 1;
                continue;
            }
            for message in stored.messages(log.partition, Offset(from))? {
                page.messages.push(message.map(|it| (it.offset.0, it.message.body.unwrap_or_default()))?);
            }
        }
        Ok(Some(page))
    }
}

/// Takes the first batch out of `records`.
pub(super) fn take_batch(records: &mut Bytes) -> Result<StoredBatch> {
    let mut header = records.clone();
    let (first_offset, length) = (Offset(header.try_get_u64()?), header.try_get_u32()? as usize);
    Ok(StoredBatch { first_offset, batch: Batch::parse(records.split_to(records.len() - header.len() + length))? })
}
