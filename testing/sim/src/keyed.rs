//! A topic of one partition whose every message is known, so that a reader can tell what retention and compaction have
//! removed from what is missing. One idempotent writer puts message `n` at offset `n`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tidelog_checker::Log;
use tidelog_metadata::{Partition, Segment};
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::fetch_request::From;
use tidelog_proto::{ErrorCode, LogKind, SettingsChange, TopicSettings};

use crate::cluster::{Cluster, until};

const BODY_BYTES: usize = 400;

/// More than any message takes, with its batch and its entry around it.
const ENTRY_BYTES: u64 = BODY_BYTES as u64 + 200;

pub(crate) struct Keyed<'a> {
    cluster: &'a Cluster,
    name: &'static str,
    settings: TopicSettings,
    sent: RefCell<Vec<v1::Message>>,
    confirmed: Cell<u64>,
}

impl<'a> Keyed<'a> {
    pub(crate) async fn create(cluster: &'a Cluster, name: &'static str, change: SettingsChange) -> Result<Self> {
        let settings =
            cluster.client.create_topic(name, change).await?.topic.settings.unwrap_or_default().try_into()?;
        cluster.metadata.sync().await?;
        Ok(Self { cluster, name, settings, sent: RefCell::default(), confirmed: Cell::new(0) })
    }

    pub(crate) async fn put(&self, key: u8) -> Result<()> {
        self.publish(key, Some(format!("{:-<BODY_BYTES$}", self.end()))).await
    }

    pub(crate) async fn delete(&self, key: u8) -> Result<()> {
        self.publish(key, None).await
    }

    async fn publish(&self, key: u8, body: Option<String>) -> Result<()> {
        let message = v1::Message { key: Some(vec![key].into()), body: body.map(Into::into), ..Default::default() };
        self.sent.borrow_mut().push(message);
        self.resend(self.end()).await?;
        self.confirmed.update(|count| count + 1);
        Ok(())
    }

    /// Sends a message under the sequence that it had.
    pub(crate) async fn resend(&self, offset: u64) -> Result<()> {
        let message = self.sent.borrow()[offset as usize].clone();
        let stored_at = self.cluster.insist_on(self.name, message, offset as u32).await?;
        ensure!(stored_at == offset, "message {offset} of {} got offset {stored_at}", self.name);
        Ok(())
    }

    pub(crate) fn end(&self) -> u64 {
        self.confirmed.get()
    }

    pub(crate) fn partition(&self) -> Result<Partition> {
        self.cluster.first_partition(self.name)
    }

    /// Has all that is confirmed tiered, and compacted if the topic is. Without a store, it waits for segments to age.
    pub(crate) async fn settle(&self) -> Result<()> {
        self.cluster.settle(Log { topic: self.name, partition: 0 }, self.end()).await
    }

    /// Waits until the bookies carry no object but the topic's present ones, and returns those carriers.
    pub(crate) async fn carriers(&self) -> Result<Vec<Segment>> {
        let (id, mut carriers) = (self.partition()?.id, Vec::new());
        let is_tidy = async || {
            let catalog = self.cluster.metadata.catalog();
            carriers = catalog.log(id, LogKind::Objects).cloned().collect();
            catalog.log(id, LogKind::Messages).filter_map(Segment::carrier).count() == carriers.len()
        };
        until("the unused carriers have gone", is_tidy).await.map(|()| carriers)
    }

    /// One fetch, checked against what was sent. Returns the offsets of its messages, and where to go on.
    pub(crate) async fn fetch(&self, from: u64, max_messages: u32) -> Result<(Vec<u64>, u64)> {
        let page = match self.cluster.fetch(self.name, From::Offset(from), max_messages).await {
            Err(error) if error.code == ErrorCode::OffsetOutOfRange => {
                let start = error.offsets.context("the error lacks the range")?.start.0;
                self.check_expired(from..start)?;
                return Ok((Vec::new(), start));
            }
            page => page?,
        };
        let mut next = from;
        for v1::StoredMessage { offset, key, body, .. } in &page.messages {
            let is_as_sent = self.sent.borrow().get(*offset as usize).is_some_and(|m| (&m.key, &m.body) == (key, body));
            ensure!(*offset >= next && is_as_sent, "{} has a wrong message at offset {offset}", self.name);
            self.check_compacted(std::mem::replace(&mut next, offset + 1)..*offset)?;
        }
        self.check_compacted(next..page.next_offset)?;
        Ok((page.messages.iter().map(|message| message.offset).collect(), page.next_offset))
    }

    /// The offsets of all messages from `from` up to at least the present end.
    pub(crate) async fn read(&self, mut from: u64, max_messages: u32) -> Result<Vec<u64>> {
        let (end, mut offsets) = (self.end(), Vec::new());
        while from < end {
            let (page, next) = self.fetch(from, max_messages).await?;
            offsets.extend(page);
            from = next;
        }
        Ok(offsets)
    }

    /// Fails unless a compacted topic has the last value of each key that has one, and nothing older.
    pub(crate) async fn expect_table(&self) -> Result<()> {
        let read = self.read(0, 100).await?;
        let sent = self.sent.borrow();
        let last: BTreeMap<_, _> = (0..).zip(sent.iter()).map(|(offset, message)| (&message.key, offset)).collect();
        let mut expected: Vec<u64> = last.into_values().collect();
        expected.sort_unstable();
        expected.retain(|offset| sent[*offset as usize].body.is_some() || read.contains(offset));
        ensure!(read == expected, "{} holds {read:?}, not {expected:?}", self.name);
        Ok(())
    }

    fn check_expired(&self, removed: Range<u64>) -> Result<()> {
        let kept_bytes = (self.sent.borrow().len() as u64).saturating_sub(removed.end) * ENTRY_BYTES;
        let may_go =
            self.settings.age_limit().is_some() || self.settings.size_limit().is_some_and(|most| kept_bytes >= most);
        ensure!(!removed.is_empty() && may_go, "{} has lost the offsets {removed:?}", self.name);
        Ok(())
    }

    fn check_compacted(&self, skipped: Range<u64>) -> Result<()> {
        let sent = self.sent.borrow();
        for offset in skipped {
            let (message, later) = sent.get(offset as usize..).and_then(<[_]>::split_first).context("past the end")?;
            let may_go = message.body.is_none() || later.iter().any(|later| later.key == message.key);
            ensure!(self.settings.compact && may_go, "{} has lost offset {offset}", self.name);
        }
        Ok(())
    }
}
