//! The leader's hold on the object store: it takes a turn there before anything is written or deleted, and stops the
//! cluster once the store has passed to another history. `bucket/turns.rs` explains turns.

use std::convert::Infallible;
use std::time::Duration;

use tidelog_node::bucket::{Bucket, BucketError};
use tidelog_proto::{ClaimId, Release};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use super::Node;
use super::leader::Leadership;
use crate::bucket::{Marker, Snapshot, TakenTurn};
use crate::{Catalog, Command, Turn};

/// While the catalog changes, a turn is taken this often even if nothing is tiered. A copy of the cluster is then out
/// of date as soon as the original has confirmed more messages, and cannot take the store from it.
const TURN_INTERVAL: Duration = Duration::from_secs(5);

/// How often an idle cluster looks whether the store is still its own. It writes nothing for that.
const LOOK_INTERVAL: Duration = Duration::from_secs(10);

/// The catalog may change thousands of times a second, and claims that come close together share a turn.
const CATALOG_PAUSE: Duration = Duration::from_millis(20);

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Lasts for one leadership.
pub(super) struct Tenure<'a> {
    node: &'a Node,
    leadership: &'a Leadership,
    /// Locked while a turn is being taken. `None` until one has been, and after a failure.
    last: Mutex<Option<LastTurn>>,
}

#[derive(Clone, Copy)]
struct LastTurn {
    at: Instant,
    /// The version of the catalog that recorded it.
    version: u64,
}

impl<'a> Tenure<'a> {
    pub(super) fn new(node: &'a Node, leadership: &'a Leadership) -> Self {
        Self { node, leadership, last: Mutex::new(None) }
    }

    /// Clears new claims, keeps the turns up with the catalog, and looks at the store in between.
    pub(super) async fn keep(&self) -> Infallible {
        let mut catalogs = self.node.group.me.applied.watch();
        drop(catalogs.wait_for(|catalog| !catalog.store().url.is_empty()).await);
        let mut look_at = Instant::now();
        loop {
            let last = *self.last.lock().await;
            let catalog = catalogs.borrow_and_update().clone();
            let (turn_at, now) = (turn_due(&catalog, last), Instant::now());
            let done = if turn_at.is_some_and(|at| at <= now) {
                self.take_turn().await
            } else if look_at <= now {
                verify(self.node).await.map(drop)
            } else {
                drop(timeout_at(turn_at.map_or(look_at, |at| at.min(look_at)), catalogs.changed()).await);
                sleep(CATALOG_PAUSE).await;
                continue;
            };
            look_at = Instant::now() + LOOK_INTERVAL;
            if let Err(error) = done {
                self.fail_waiting_claims(&error).await;
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Once this has succeeded, whatever the catalog allowed at the time of the call may be done to the store: every
    /// history that can still take a turn has that catalog in its past.
    pub(super) async fn take_turn(&self) -> Result<(), BucketError> {
        let mut last = self.last.lock().await;
        let (node, catalog) = (self.node, self.node.group.me.applied.catalog());
        if catalog.format() < Release::FORMAT_2 {
            return verify(node).await.map(drop);
        }
        // An earlier leader, or a failed attempt, may have recorded a turn and not taken it. None may be skipped, since
        // another history could have that one.
        if last.take().is_none() && verify(node).await? < catalog.store().turn.number {
            take(node, catalog.store().turn).await?;
        }
        let catalog = node.group.me.applied.catalog();
        let turn = catalog.store().turn.next(&node.env);
        let version = self.record(turn, ClaimId(0)).await?;
        take(node, turn).await?;
        if waiting_claims(&catalog).next().is_some() {
            self.record(turn, catalog.store().last_claim).await?;
        }
        *last = Some(LastTurn { at: Instant::now(), version });
        Ok(())
    }

    async fn record(&self, turn: Turn, cleared_claim: ClaimId) -> Result<u64, BucketError> {
        let decided = self.leadership.decide(vec![Command::RecordTurn { turn, cleared_claim }]).await;
        decided.map(|(_, version)| version).map_err(|error| BucketError::Unavailable(error.message))
    }

    /// So that the status names the cause, and the work is granted again after a pause.
    async fn fail_waiting_claims(&self, cause: &BucketError) {
        let catalog = self.node.group.me.applied.catalog();
        let ends = waiting_claims(&catalog).map(|claim| Command::EndClaim { claim, result: Err(cause.to_string()) });
        // It fails only if the leadership has ended.
        drop(self.leadership.decide(ends.collect()).await);
    }
}

fn waiting_claims(catalog: &Catalog) -> impl Iterator<Item = ClaimId> {
    catalog.claims().filter(|claim| !catalog.is_cleared(claim)).map(|claim| claim.id)
}

fn turn_due(catalog: &Catalog, last: Option<LastTurn>) -> Option<Instant> {
    match last {
        _ if catalog.format() < Release::FORMAT_2 => None,
        Some(last) if waiting_claims(catalog).next().is_some() => Some(last.at),
        Some(last) => (catalog.version() > last.version).then_some(last.at + TURN_INTERVAL),
        None => Some(Instant::now()),
    }
}

/// Takes a turn that the catalog has recorded.
pub(super) async fn take(node: &Node, turn: Turn) -> Result<(), BucketError> {
    let recoveries = node.group.me.applied.catalog().store().recoveries;
    if (TakenTurn { turn, recoveries }).take(&*node.store.unverified().await?).await? {
        return Ok(());
    }
    verify(node).await?;
    Err(BucketError::Unavailable("a later leader has taken a turn in the object store".to_owned()))
}

/// Makes sure that the store knows nothing that the catalog does not, and returns the number of its newest turn.
/// Otherwise the node is marked as superseded, which stops the cluster.
pub(super) async fn verify(node: &Node) -> Result<u64, BucketError> {
    let bucket = node.store.unverified().await?;
    let found = Found::in_store(&*bucket).await?;
    // In this order, all that an earlier or later leader of this history has stored is in the catalog.
    let catalog = node.group.read().await.map_err(|error| BucketError::Unavailable(error.message))?;
    let Some(refusal) = found.refusal(&*bucket, &catalog) else { return Ok(found.turn.number) };
    node.superseded.send_replace(Some(refusal.clone()));
    Err(refusal)
}

/// What the store says of whose it is.
struct Found {
    marker: Marker,
    turn: Turn,
    /// The recoveries and the version of the newest snapshot, which is all that the first release has left to go by.
    snapshot: Option<(u32, u64)>,
}

impl Found {
    async fn in_store(bucket: &dyn Bucket) -> Result<Self, BucketError> {
        let (marker, newest) = futures::try_join!(Marker::expect(bucket), TakenTurn::newest(bucket))?;
        let snapshot = if newest.turn.number == 0 { Snapshot::newest_name(bucket).await? } else { None };
        Ok(Self { marker, turn: newest.turn, snapshot })
    }

    fn refusal(&self, bucket: &dyn Bucket, catalog: &Catalog) -> Option<BucketError> {
        if self.marker.cluster != catalog.counters().cluster {
            return Some(self.marker.refusal(bucket));
        }
        let (own, url) = (catalog.store(), bucket.url());
        let has_other_turn = self.turn.number >= own.turn.number && self.turn != own.turn;
        (has_other_turn || self.snapshot > Some((own.recoveries, catalog.version()))).then(|| {
            BucketError::Refused(format!(
                "{url} has been used by another copy of this cluster since the two parted, so this one is out of date \
                 and must not change it; start the data directories that used the store last, or, if they are lost for \
                 good, run `tidelog cluster recover --store {url}` and start with empty ones"
            ))
        })
    }
}
