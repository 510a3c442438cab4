//! The leader's long-lived streams: watches and heartbeats. Both end with the leadership.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use tidelog_proto::{Error, Result};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tonic::Streaming;

use super::leader::Leadership;
use crate::control::StreamId;
use crate::raft::Group;
use crate::timing;
use crate::wire::raft::log_id_to_wire;
use crate::wire::{in_pieces, pb, required};
use crate::{Catalog, Registration};

/// The differences between the catalog of `version` and later ones. A slow watcher gets fewer and larger ones.
pub(super) fn watch(
    group: Group,
    leadership: &Leadership,
    version: u64,
    as_bookie: bool,
) -> Result<BoxStream<'static, tonic::Result<pb::WatchResponse>>> {
    if version > group.me.applied.catalog().version().max(group.me.applied.followed().version()) {
        return Err(Error::unavailable("its catalog is older than one seen before"));
    }
    let (pieces, mut sending) = mpsc::channel(1);
    let known = group.me.applied.followed_at(version);
    let feeding = tidelog_env::spawn(feed(group, (version, known), as_bookie, pieces));
    let stream = futures::stream::poll_fn(move |context| {
        let _ends_with_the_stream = &feeding;
        sending.poll_recv(context)
    });
    Ok(stream.map(Ok).take_until(leadership.ended.clone().cancelled_owned()).boxed())
}

async fn feed(
    group: Group,
    (seen, known): (u64, Option<Arc<Catalog>>),
    as_bookie: bool,
    pieces: mpsc::Sender<pb::WatchResponse>,
) -> Option<()> {
    let mut from_nothing = known.is_none();
    let (mut sent, mut sent_members) = (known.unwrap_or_default(), BTreeMap::new());
    let mut catalogs = group.me.applied.follow();
    loop {
        let mut members = group.addresses();
        if members == sent_members {
            members.clear();
        } else {
            sent_members.clone_from(&members);
        }
        let latest = catalogs.borrow_and_update().clone();
        // With no difference this is one empty piece, which is the keep-alive.
        for (changes, last) in in_pieces(latest.changes_since(&sent).filter(|it| !as_bookie || it.concerns_bookies())) {
            let version = (last && latest.version() > sent.version().max(seen)).then_some(latest.version());
            let piece = pb::WatchResponse {
                from_nothing: std::mem::take(&mut from_nothing),
                changes,
                version,
                members: std::mem::take(&mut members),
                committed: group.me.applied.last().filter(|_| last).map(log_id_to_wire),
                went_back: false,
            };
            pieces.send(piece).await.ok()?;
        }
        sent = latest;
        drop(timeout(timing::KEEP_ALIVE, catalogs.changed()).await);
    }
}

/// An open heartbeat stream. However the stream ends, dropping this tells the leader.
struct Listening {
    leadership: Arc<Leadership>,
    stream: StreamId,
}

impl Listening {
    fn hear(&self, beat: tonic::Result<pb::HeartbeatRequest>) -> tonic::Result<pb::HeartbeatResponse> {
        let beat = beat?;
        let report = beat.report.unwrap_or_default().try_into()?;
        let urgent = self.leadership.liveness.lock().beat(self.stream, report, beat.unhurried, Instant::now());
        if urgent.ok_or_else(|| Error::unavailable("the node was given up, and has to register again"))? {
            self.leadership.news.notify_one();
        }
        Ok(pb::HeartbeatResponse {})
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.leadership.liveness.lock().close(self.stream, Instant::now());
        self.leadership.news.notify_one();
    }
}

/// Registers the node that `first` names, and answers its heartbeats without waiting for any proposal.
pub(super) fn heartbeats(
    leadership: Arc<Leadership>,
    format: u32,
    first: pb::HeartbeatRequest,
    beats: Streaming<pb::HeartbeatRequest>,
) -> Result<BoxStream<'static, tonic::Result<pb::HeartbeatResponse>>> {
    let registration = Registration::try_from(required("registration", first.registration)?)?;
    registration.check()?;
    registration.release.check_reads(format)?;
    let report = first.report.unwrap_or_default().try_into()?;
    let stream = leadership.liveness.lock().open(registration, report, Instant::now())?;
    leadership.news.notify_one();
    let ended = leadership.ended.clone().cancelled_owned();
    let listening = Listening { leadership, stream };
    let answers =
        futures::stream::iter([Ok(pb::HeartbeatResponse {})]).chain(beats.map(move |beat| listening.hear(beat)));
    Ok(answers.take_until(ended).boxed())
}
