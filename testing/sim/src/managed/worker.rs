//! The worker, which takes turns between single calls and a stream.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::channel::mpsc;
use tidelog_proto::wire::v1::work_request::Request;
use tidelog_proto::wire::v1::work_response::Event;
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{Error, duration_to_wire};
use tokio::time::{Instant, sleep, timeout};

use super::Round;
use crate::door::next;

const WAIT: Duration = Duration::from_millis(500);

/// Longer than a storm keeps a broker from hearing of a deletion.
const NEWS_PATIENCE: Duration = Duration::from_secs(55);

pub(super) struct Stream {
    requests: mpsc::UnboundedSender<v1::WorkRequest>,
    answers: tonic::Streaming<v1::WorkResponse>,
}

impl Round<'_> {
    /// Returns only with an error.
    pub(super) async fn work(&self) -> Result<()> {
        let dice = &self.cluster.dice;
        loop {
            let most = dice.pick(&[1, 4]);
            if dice.one_in(3) {
                self.work_on_stream(most).await?
            } else {
                self.work_by_calls(most).await?
            }
            if !self.is_calm.get() {
                sleep(dice.millis(0..=300)).await;
            }
        }
    }

    async fn work_by_calls(&self, max_messages: u32) -> Result<()> {
        let ((topic, subscription), asked_at) = (self.names(), Instant::now());
        let request = v1::ReceiveRequest {
            topic,
            subscription,
            max_messages,
            wait: Some(duration_to_wire(WAIT)),
            ..Default::default()
        };
        let received: v1::ReceiveResponse = self.insist("Subscriptions/Receive", request).await?;
        for delivery in received.deliveries {
            let settle = async |settlement| {
                let (topic, subscription) = self.names();
                let request = v1::SettleRequest { topic, subscription, settlement: Some(settlement) };
                self.door().call("Subscriptions/Settle", request).await.ok()
            };
            self.handle(delivery, asked_at, settle).await?;
        }
        Ok(())
    }

    /// Settles the first messages that a stream brings, and then drops it with whatever else it holds.
    async fn work_on_stream(&self, most: u32) -> Result<()> {
        let asked_at = Instant::now();
        let Ok(mut stream) = self.open_stream(most).await else { return Ok(()) };
        let Ok(Some(Event::Received(received))) = timeout(WAIT, stream.next_event()).await else { return Ok(()) };
        for delivery in received.deliveries {
            self.handle(delivery, asked_at, async |settlement| stream.settle(settlement).await).await?;
        }
        Ok(())
    }

    /// `settle` tries once only, since the repeat of an ack that has counted is called stale.
    async fn handle(
        &self,
        v1::Delivery { message, receipt, .. }: v1::Delivery,
        asked_at: Instant,
        settle: impl AsyncFnOnce(v1::Settlement) -> Option<v1::SettleResponse>,
    ) -> Result<()> {
        let number = self.accounts.borrow().check_delivery(&message.unwrap_or_default(), asked_at)?;
        let fate = self.cluster.dice.pick(&[Action::Ack, Action::Ack, Action::Nack, Action::Reject]);
        let action = if self.is_calm.get() { Action::Ack } else { fate };
        self.accounts.borrow_mut().being_acked = (action == Action::Ack).then_some(number);
        let settlement = v1::Settlement { action: action.into(), receipts: vec![receipt], ..Default::default() };
        let settled = settle(settlement).await;
        if action == Action::Ack {
            self.accounts.borrow_mut().note_ack(number, settled.map(|it| it.stale.is_empty()));
        }
        Ok(())
    }

    pub(super) async fn open_stream(&self, messages: u32) -> Result<Stream, Error> {
        let ((topic, subscription), (requests, sent)) = (self.names(), mpsc::unbounded());
        let open =
            v1::Open { topic, subscription, credit: Some(v1::Credit { messages, bytes: 0 }), ..Default::default() };
        requests.unbounded_send(v1::WorkRequest { request: Some(Request::Open(open)) }).expect("its receiver is here");
        let mut answers = self.door().stream("Subscriptions/Work", sent).await?;
        next(&mut answers).await.map(|_opened| Stream { requests, answers })
    }
}

impl Stream {
    /// `None` once it has ended, in whatever way.
    async fn next_event(&mut self) -> Option<Event> {
        next(&mut self.answers).await.ok()??.event
    }

    async fn settle(&mut self, settlement: v1::Settlement) -> Option<v1::SettleResponse> {
        self.requests.unbounded_send(v1::WorkRequest { request: Some(Request::Settle(settlement)) }).ok()?;
        loop {
            if let Event::Settled(settled) = self.next_event().await? {
                return Some(settled);
            }
        }
    }

    /// For a stream whose topic has been deleted.
    pub(super) async fn check_end(mut self) -> Result<()> {
        let ended = timeout(NEWS_PATIENCE, async { while self.next_event().await.is_some() {} }).await;
        ensure!(ended.is_ok(), "a worker's stream has outlived its topic");
        Ok(())
    }
}
