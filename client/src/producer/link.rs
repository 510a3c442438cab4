//! One publish stream to one broker.
//!
//! Its channels need no bound of their own: each item stands for a batch that counts against the producer's buffer.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidelog_env::Task;
use tidelog_proto::wire::batch::v1::publish_stream_response::Outcome;
use tidelog_proto::wire::batch::v1::{PUBLISH_STREAM, PublishRequest, PublishStreamRequest};
use tidelog_proto::{Error, ErrorCode, Published, Result};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::pipeline::Tag;
use crate::brokers::Broker;

/// With this many batches unanswered, a broker has enough to do, and one more only joins the queue.
const CROWD: usize = 256;

/// What a link has to tell.
pub(super) struct Event {
    pub(super) address: Arc<str>,
    pub(super) kind: EventKind,
}

pub(super) enum EventKind {
    Answered(Tag, Result<Published>),
    /// The link that was opened for the batch with this tag has ended, with this answer to all that it carried.
    Ended(Tag, Error),
}

pub(super) struct Link {
    pub(super) broker: Arc<Broker>,
    pub(super) first_tag: Tag,
    /// The partition and time of each sending whose answer is awaited. Tags rise, so the first is the oldest.
    pub(super) unanswered: BTreeMap<Tag, (u32, Instant)>,
    /// A link that answers anything is alive, however long its token's rate makes a batch wait.
    pub(super) answered_at: Instant,
    requests: mpsc::UnboundedSender<PublishStreamRequest>,
    _task: Task,
}

impl Link {
    pub(super) fn open(broker: Arc<Broker>, first_tag: Tag, events: mpsc::UnboundedSender<Event>) -> Self {
        let (requests, queued) = mpsc::unbounded_channel();
        let peer = broker.clone();
        let _task = tidelog_env::spawn(async move {
            let tell = |kind| drop(events.send(Event { address: peer.address.clone(), kind }));
            let error = converse(&peer, queued, &tell).await;
            tell(EventKind::Ended(first_tag, error));
        });
        Self { broker, first_tag, unanswered: BTreeMap::new(), answered_at: Instant::now(), requests, _task }
    }

    pub(super) fn send(&mut self, tag: Tag, partition: u32, publish: PublishRequest) {
        self.unanswered.insert(tag, (partition, Instant::now()));
        // If the stream has ended, the event that says so is on its way.
        drop(self.requests.send(PublishStreamRequest { tag, publish: Some(publish) }));
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.unanswered.len() >= CROWD
    }

    /// When the oldest sending without an answer was made.
    pub(super) fn waiting_since(&self) -> Option<Instant> {
        self.unanswered.values().next().map(|(_, sent_at)| *sent_at)
    }
}

async fn converse(
    broker: &Broker,
    requests: mpsc::UnboundedReceiver<PublishStreamRequest>,
    tell: &impl Fn(EventKind),
) -> Error {
    let opened = PUBLISH_STREAM.open(broker.channel(), UnboundedReceiverStream::new(requests)).await;
    let mut answers = match broker.answered(opened, Error::from_write) {
        Ok(answers) => answers,
        Err(error) => return error,
    };
    let cause = loop {
        let answer = match answers.message().await {
            Ok(Some(answer)) => answer,
            Ok(None) => break "the broker ended the stream".to_owned(),
            Err(status) => break Error::from_read(&status).message,
        };
        let outcome = match answer.outcome {
            Some(Outcome::Published(published)) => Ok(published.into()),
            Some(Outcome::Error(error)) => Err(error.into()),
            None => Err(Error::outcome_unknown("the broker's answer is empty")),
        };
        tell(EventKind::Answered(answer.tag, outcome));
    };
    Error::new(ErrorCode::OutcomeUnknown, cause).within(&broker.address)
}
