//! The task that reads the replication stream, and answers the server also while a round is under way.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tidelog_env::Task;
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval};
use tokio_postgres::types::PgLsn;

use super::ROUND_ROWS;
use crate::postgres::Replication;
use crate::postgres::pgoutput::{Change, RowName, decode};
use crate::{Error, Result};

const CONFIRM_INTERVAL: Duration = Duration::from_secs(1);

/// A server that is busy decoding answers after half of its `wal_sender_timeout`, which is 60 s by default.
const SILENCE: Duration = Duration::from_secs(120);

/// A row that has committed.
pub(super) struct Insert {
    pub(super) name: RowName,
    pub(super) xid: u32,
    pub(super) commit: PgLsn,
    /// A stream that starts here has this row again.
    pub(super) after: PgLsn,
}

struct Positions {
    passed: AtomicU64,
    confirmed: AtomicU64,
}

/// A transaction of any size passes through it a few rows at a time.
pub(super) struct Feed {
    pub(super) inserts: mpsc::Receiver<Insert>,
    positions: Arc<Positions>,
    task: Task<Result<Infallible>>,
}

impl Feed {
    /// Follows a stream that has started at `start`, for the table with this `oid`.
    pub(super) fn follow(stream: Replication, oid: u32, start: PgLsn) -> Self {
        let (sender, inserts) = mpsc::channel(2 * ROUND_ROWS);
        let positions = Arc::new(Positions { passed: u64::from(start).into(), confirmed: u64::from(start).into() });
        Self { inserts, task: tidelog_env::spawn(read(stream, oid, sender, positions.clone())), positions }
    }

    /// The inserts of all that committed before this position have been put into `inserts`.
    pub(super) fn passed(&self) -> PgLsn {
        self.positions.passed.load(SeqCst).into()
    }

    /// Lets the slot move on to `position`.
    pub(super) fn confirm(&self, position: PgLsn) {
        self.positions.confirmed.fetch_max(position.into(), SeqCst);
    }

    /// Fails if the stream has ended, after which the feed is of no more use.
    pub(super) async fn check(&mut self) -> Result<()> {
        if !self.inserts.is_closed() {
            return Ok(());
        }
        let Err(error) = (&mut self.task).await.expect("a panic ends the process");
        Err(error)
    }
}

async fn read(
    mut stream: Replication,
    oid: u32,
    inserts: mpsc::Sender<Insert>,
    positions: Arc<Positions>,
) -> Result<Infallible> {
    let (mut transaction, mut waiting, mut heard_at) = (None, None, Instant::now());
    let mut ticks = interval(CONFIRM_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let confirmed = || positions.confirmed.load(SeqCst).into();
    loop {
        let data = tokio::select! {
            biased;
            _ = ticks.tick() => {
                if waiting.is_none() && heard_at.elapsed() > SILENCE {
                    return Err(Error::Outage("the replication stream has gone silent".into()));
                }
                stream.confirm(confirmed(), waiting.is_none()).await?;
                continue;
            }
            Ok(room) = inserts.reserve(), if waiting.is_some() => {
                room.send(waiting.take().expect("the branch is guarded"));
                heard_at = Instant::now();
                continue;
            }
            data = stream.next(), if waiting.is_none() => data?,
        };
        heard_at = Instant::now();
        match (decode(&data, oid)?, transaction) {
            (Change::Begin { xid, commit }, None) => transaction = Some((xid, commit)),
            (Change::Insert(name), Some((xid, commit))) => {
                waiting = Some(Insert { name, xid, commit, after: positions.passed.load(SeqCst).into() });
            }
            (Change::Commit { end }, Some(_)) => {
                transaction = None;
                positions.passed.fetch_max(end.into(), SeqCst);
            }
            (Change::KeepAlive { position, wants_reply }, _) => {
                if transaction.is_none() {
                    positions.passed.fetch_max(position.into(), SeqCst);
                }
                if wants_reply {
                    stream.confirm(confirmed(), false).await?;
                }
            }
            (Change::Other, _) => {}
            (change, _) => return Err(Error::Outage(format!("the replication stream has {change:?} out of turn"))),
        }
    }
}
