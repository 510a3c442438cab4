//! Keeps a node up in the catalog, from a thread and a connection that carry nothing else.
//!
//! The leader takes a broken stream for a dead node. So a stream whose answers are late is never closed on suspicion:
//! it keeps beating until a stream to the leader, whoever that turns out to be, has replaced it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, Stream, StreamExt};
use tidelog_proto::Error;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Streaming;

use super::locate::{self, Stub};
use super::{RETRY, View};
use crate::control::UNHURRIED;
use crate::timing;
use crate::wire::{pb, within};
use crate::{Registration, Report};

/// After this many heartbeats without an answer, the search for another leader starts.
const SUSPECT_AFTER: u32 = 4;

const OPEN_TIMEOUT: Duration = Duration::from_secs(1);

/// A node's registration. Dropping it stops the heartbeats, and the node is down at once.
#[must_use = "the node is down once this is dropped"]
pub struct Registered {
    _stop: DropGuard,
}

#[derive(Clone)]
struct Heart {
    view: Arc<View>,
    registration: Registration,
    report: watch::Receiver<Report>,
    told_progress: u64,
}

/// A heartbeat stream, which beats until it is dropped.
struct Beating {
    answers: Streaming<pb::HeartbeatResponse>,
    _stop: DropGuard,
}

pub(super) fn start(
    view: Arc<View>,
    registration: Registration,
    report: watch::Receiver<Report>,
) -> io::Result<Registered> {
    registration.check().map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
    let (stop, scheduler) = (CancellationToken::new(), view.env.scheduler.clone());
    let (stopped, heart) = (stop.clone().cancelled_owned(), Heart { view, registration, report, told_progress: 0 });
    let beating = async move {
        tokio::select! {
            () = stopped => {}
            () = heart.run() => {}
        }
    };
    scheduler.isolate("heartbeat", Box::pin(beating))?;
    Ok(Registered { _stop: stop.drop_guard() })
}

impl Heart {
    async fn run(self) {
        let (mut current, mut backoff, mut last_refusal) = (None::<Beating>, RETRY, None);
        loop {
            if let Some(beating) = &mut current {
                while let Ok(Some(_)) =
                    within(SUSPECT_AFTER * interval(self.is_unhurried()), beating.answers.message()).await
                {
                    backoff.reset();
                }
            }
            backoff.pause(&self.view.env).await;
            match self.open(locate::leader(&self.view, drop).await).await {
                Ok(beating) => current = Some(beating),
                Err(error) if error.code.is_transient() || last_refusal.as_ref() == Some(&error) => {}
                Err(error) => {
                    tracing::warn!(%error, "the metadata service refuses to register this node");
                    last_refusal = Some(error);
                }
            }
        }
    }

    /// Returns once the leader has taken the stream as the node's current one.
    async fn open(&self, mut leader: Stub) -> Result<Beating, Error> {
        let stop = CancellationToken::new();
        let (beats, stop) = (self.beats(stop.clone()), stop.drop_guard());
        let answers = within(OPEN_TIMEOUT, leader.heartbeat(beats)).await?.into_inner();
        Ok(Beating { answers, _stop: stop })
    }

    fn beats(&self, stop: CancellationToken) -> impl Stream<Item = pb::HeartbeatRequest> + Send + use<> {
        let beats = futures::stream::unfold((self.clone(), None), async |(mut heart, pause)| {
            let registration = match pause {
                Some(pause) => heart.rest(pause).map(|()| None).await,
                None => Some(heart.registration.clone().into()),
            };
            let (cluster, report) = (heart.view.cluster(), *heart.report.borrow());
            heart.told_progress = report.progress;
            // The leader expects the heartbeat after a registration at the usual time.
            let unhurried = registration.is_none() && heart.is_unhurried();
            Some((
                pb::HeartbeatRequest { cluster, registration, report: Some(report.into()), unhurried },
                (heart, Some(interval(unhurried))),
            ))
        });
        beats.take_until(stop.cancelled_owned())
    }

    /// Waits for the next heartbeat. Progress cuts that short: until the catalog has it, a bookie's disk could go back
    /// to before it unnoticed. The bookie limits how often it reports progress.
    async fn rest(&mut self, pause: Duration) {
        let told = self.told_progress;
        let progressed = self.report.wait_for(|report| report.progress != told).map(|report| report.is_ok());
        tokio::select! {
            biased;
            () = sleep(pause) => {}
            true = progressed => {}
        }
    }

    /// Where no node could step in for this one or for the leader, noticing a silence quickly gains nothing, and the
    /// heartbeats would be most of what an idle machine does.
    fn is_unhurried(&self) -> bool {
        let Registration { id, role, .. } = self.registration;
        self.view.members.borrow().len() == 1
            && self.view.catalog.borrow().nodes(role).all(|node| node.id == id || !node.up)
    }
}

fn interval(unhurried: bool) -> Duration {
    if unhurried { timing::HEARTBEAT_INTERVAL * UNHURRIED } else { timing::HEARTBEAT_INTERVAL }
}
