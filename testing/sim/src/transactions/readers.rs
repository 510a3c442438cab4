//! Those who read what transactions publish: through both doors and a subscription, and once more for the verdict.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::{try_join_all, try_join3};
use tidelog_checker::{FinalLog, Log};
use tidelog_client::{Outcome, WorkerOptions};

use tidelog_proto::wire::v1::fetch_request::From;

use super::{AUDIT, BALANCES, LOGS, RECENT, TransactionLoad};
use crate::cluster::until;
use crate::kafka::{KafkaReader, Page};

const WAIT: Duration = Duration::from_millis(500);

impl TransactionLoad<'_> {
    /// Returns only with a broken promise.
    pub(super) async fn follow(&self) -> Result<()> {
        let uncommitted = self.read_uncommitted(self.cluster.dice.pick(&LOGS[..4]));
        try_join3(try_join_all(LOGS.map(|log| self.read_on(log))), uncommitted, self.receive()).await.map(drop)
    }

    /// It changes doors at random, and now and then goes back.
    async fn read_on(&self, log: Log) -> Result<()> {
        let (dice, mut kafka, mut from) = (&self.cluster.dice, KafkaReader::new(self.cluster), 0);
        loop {
            let page = match log != RECENT && dice.one_in(2) {
                true => kafka.fetch(log, from, WAIT).await?,
                false => Some(self.fetch(log, from, dice.pick(&[3, 100])).await?),
            };
            if let Some(Page { messages, next, .. }) = page {
                self.history.borrow_mut().page(log, from..next, &messages)?;
                from = if dice.one_in(10) { dice.between(0..=next) } else { next };
            }
            tokio::time::sleep(dice.millis(10..=400)).await;
        }
    }

    async fn read_uncommitted(&self, log: Log) -> Result<()> {
        let (dice, mut kafka, mut from) = (&self.cluster.dice, KafkaReader::uncommitted(self.cluster), 0);
        loop {
            if let Some(Page { messages, next, .. }) = kafka.fetch(log, from, WAIT).await? {
                self.history.borrow_mut().uncommitted_page(log, from..next, &messages)?;
                from = if dice.one_in(10) { dice.between(0..=next) } else { next };
            }
            tokio::time::sleep(dice.millis(10..=400)).await;
        }
    }

    /// What retention has removed is passed over.
    async fn fetch(&self, log: Log, from: u64, max_messages: u32) -> Result<Page> {
        let page = self.cluster.fetch_in((log.topic, log.partition), From::Offset(from), max_messages).await;
        let start = page.as_ref().err().and_then(|error| error.offsets.clone()).map(|kept| kept.start.0);
        if let Some(next) = start.filter(|start| log == RECENT && *start > from) {
            return Ok(Page { next, ..Page::default() });
        }
        let page = page.with_context(|| format!("at offset {from} of {log}"))?;
        let messages = page.messages.into_iter().map(|it| (it.offset, it.body.unwrap_or_default())).collect();
        Ok(Page { messages, next: page.next_offset, markers: 0 })
    }

    async fn receive(&self) -> Result<()> {
        loop {
            self.pause().await;
            let Ok(worker) = self.queue(AUDIT.topic).worker(WorkerOptions::default()).await else { continue };
            while let Ok(job) = worker.next().await {
                self.history.borrow_mut().read(AUDIT, job.offset.0, job.message.body.as_deref().unwrap_or_default())?;
                self.delivered.borrow_mut().insert(job.offset.0);
                worker.settle(&job, Outcome::Ack);
            }
        }
    }

    /// A partition that is still held up after this is left to the verdict.
    pub(super) async fn until_all_have_ended(&self) -> Result<()> {
        let mut left = None;
        let none_is_left = async || {
            left = self.cluster.client.transactions(None).await.ok();
            left.as_ref().is_some_and(|left| left.total == 0)
        };
        until("every transaction has ended", none_is_left).await.with_context(|| format!("{left:?}"))?;
        for log in LOGS {
            drop(until("it is stable", async || self.held_up_at(log).await.is_ok_and(|it| it.is_none())).await);
        }
        until("the subscription has settled everything", async || self.is_settled(AUDIT.topic).await).await
    }

    async fn held_up_at(&self, log: Log) -> Result<Option<u64>> {
        let mut found = None;
        let is_answered = async || {
            let topic = self.cluster.client.topic(log.topic).await.ok();
            let partition = topic.map(|mut topic| topic.partitions.remove(log.partition as usize));
            found = partition.and_then(|it| it.end.map(|end| it.holdup.map(|_| end)));
            found.is_some()
        };
        until("an owner tells its end", is_answered).await.map(|()| found.flatten())
    }

    async fn extent(&self, log: Log) -> Result<Range<u64>> {
        let beyond = self.cluster.fetch_in((log.topic, log.partition), From::Offset(1 << 40), 1).await;
        let kept = beyond.err().and_then(|error| error.offsets).context("an error tells the range")?;
        Ok(kept.start.0..kept.end.0)
    }

    /// In the calm, has the logs tiered and compacted, reads them afresh, and judges.
    pub(crate) async fn check(&self) -> Result<()> {
        let mut logs = Vec::new();
        for log in LOGS {
            let (held_up_at, mut messages, mut from) = (self.held_up_at(log).await?, Vec::new(), 0);
            let end = self.extent(log).await?.end;
            if held_up_at.is_none() && log != RECENT && (log == BALANCES || self.cluster.shape.has_store) {
                self.cluster.settle(log, end).await?;
            }
            while from < end {
                let page = self.fetch(log, from, 1_000).await?;
                ensure!(page.next > from, "a reader gets no further than offset {from} of {log}");
                messages.extend(page.messages);
                from = page.next;
            }
            let start = self.extent(log).await?.start;
            ensure!(log == RECENT || start == 0, "{log} keeps everything, and starts at {start}");
            logs.push(FinalLog { log, start, messages, held_up_at });
        }
        let outcomes = self.history.borrow_mut().verdict(&logs)?;
        tracing::info!(?outcomes);
        let mut audited = logs.iter().filter(|it| it.log == AUDIT).flat_map(|it| &it.messages);
        let missed = audited.find(|(offset, _)| !self.delivered.borrow().contains(offset)).map(|(offset, _)| offset);
        ensure!(missed.is_none(), "the subscription has passed over offset {missed:?} of {AUDIT}");
        Ok(())
    }
}
