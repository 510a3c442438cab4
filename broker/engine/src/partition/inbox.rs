//! The publishes that a partition has not taken yet. Whatever is refused from here has certainly not been stored.

use std::sync::Arc;

use tidelog_proto::{Error, Published, Result};
use tokio::sync::{mpsc, oneshot};

use super::{Admission, Publish};

/// Dropping this unanswered says that the outcome is unknown.
pub(super) type Answer = oneshot::Sender<Result<Published>>;

pub(super) struct Request {
    pub(super) publish: Arc<Publish>,
    pub(super) admission: Admission,
    pub(super) answer: Answer,
}

pub(super) struct Inbox {
    first: Option<Request>,
    rest: mpsc::UnboundedReceiver<Request>,
}

impl Inbox {
    pub(super) fn new(requests: mpsc::UnboundedReceiver<Request>) -> Self {
        Self { first: None, rest: requests }
    }

    /// Waits until there is a request, and leaves it here. Safe to cancel.
    pub(super) async fn arrival(&mut self) {
        while self.first.is_none() {
            match self.rest.recv().await {
                Some(request) => self.first = Some(request),
                None => std::future::pending().await,
            }
        }
    }

    /// The next publish, which stays here.
    pub(super) fn peek(&mut self) -> Option<&Publish> {
        self.first = self.take();
        self.first.as_ref().map(|request| &*request.publish)
    }

    pub(super) fn take(&mut self) -> Option<Request> {
        self.first.take().or_else(|| self.rest.try_recv().ok())
    }

    pub(super) fn refuse_all(&mut self, error: &Error) {
        while let Some(request) = self.take() {
            drop(request.answer.send(Err(error.clone())));
        }
    }

    /// Sends present and future publishes on to the next owner.
    pub(super) fn close(&mut self) {
        self.rest.close();
        self.refuse_all(&super::moved());
    }
}
