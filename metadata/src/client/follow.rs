//! Follows the leader's catalog. Only complete catalogs are published, and their versions only rise.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tidelog_proto::Error;
use tokio::time::Instant;

use super::locate::{self, Stub};
use super::{RETRY, View};
use crate::Catalog;
use crate::timing;
use crate::wire::{pb, within};

/// An election is over sooner, and is not worth a line in the log.
const COMPLAIN_AFTER: Duration = Duration::from_secs(3);

pub(super) async fn run(view: Arc<View>) {
    let mut backoff = RETRY;
    while view.superseded.borrow().is_none() {
        let leader = find_leader(&view).await;
        let found_at = Instant::now();
        let Err(error) = follow(&view, leader).await;
        tracing::debug!(%error, "lost the metadata leader");
        drop(view.leader.send_replace(Err(error.message)));
        if found_at.elapsed() > timing::LEADER_SILENCE {
            backoff.reset();
        }
        backoff.pause(&view.env).await;
    }
}

async fn find_leader(view: &View) -> Stub {
    let (since, mut complained) = (Instant::now(), false);
    let leader = locate::leader(view, |why| {
        if !complained && since.elapsed() > COMPLAIN_AFTER {
            complained = true;
            tracing::warn!("waiting for the metadata service to have a leader ({why})");
        }
        drop(view.leader.send_replace(Err(why)));
    })
    .await;
    if complained {
        tracing::info!("the metadata service has a leader");
    }
    leader
}

async fn follow(view: &View, mut leader: Stub) -> Result<Infallible, Error> {
    let mut draft = Catalog::clone(&view.catalog.borrow());
    let request = pb::WatchRequest {
        cluster: view.cluster(),
        version: draft.version,
        seen: *view.seen.lock(),
        as_bookie: view.is_bookie,
    };
    let mut pieces = within(timing::LEADER_SILENCE, leader.watch(request)).await?.into_inner();
    drop(view.leader.send_replace(Ok(leader)));
    let mut unrelated = false;
    loop {
        let piece = within(timing::LEADER_SILENCE, pieces.message()).await?;
        let piece = piece.ok_or_else(|| Error::unavailable("the leader stepped down"))?;
        if piece.went_back {
            return Err(view.supersede(
                "the metadata service has gone back in time, as after a restore from a snapshot, and lacks changes that \
                 this node has acted on; start this node again",
            ));
        }
        if !piece.members.is_empty() {
            view.members.send_replace(piece.members);
        }
        if piece.from_nothing {
            unrelated = draft.version > 0;
            draft = Catalog::default();
        }
        for change in piece.changes {
            draft.apply(change.try_into()?);
        }
        view.witness(piece.committed);
        let Some(version) = piece.version else { continue };
        let published = view.catalog.borrow().clone();
        if version <= published.version {
            return Err(Error::unavailable("the leader's catalog is older than one seen before"));
        }
        if std::mem::take(&mut unrelated) {
            draft = view.env.compute(move || sharing_structure(&published, &draft)).await;
        }
        draft.version = version;
        view.catalog.send_replace(Arc::new(draft.clone()));
    }
}

/// A copy of `later` that is made from `earlier`, so that users find the difference between the two cheaply.
fn sharing_structure(earlier: &Catalog, later: &Catalog) -> Catalog {
    let mut copy = earlier.clone();
    later.changes_since(earlier).for_each(|change| copy.apply(change));
    copy
}
