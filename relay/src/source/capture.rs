//! Change data capture: the log says which rows have committed, and in which order.
//!
//! The stream has stamps only, and the rows are read from the table. So TOASTed and huge values never pass through it,
//! and a slot that falls back, as it does when the server crashes, repeats nothing: those rows are gone.
//!
//! The slot moves past a transaction only when all its rows, and all before them, have left the table.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use tidelog_env::Env;
use tokio::time::Instant;
use tokio_postgres::types::PgLsn;

use super::feed::{Feed, Insert};
use super::{ROUND_ROWS, lowest_ids, slot};
use crate::outbox::Outbox;
use crate::postgres::pgoutput::RowName;
use crate::postgres::{Database, Replication, Session};
use crate::{Error, Result};

/// How soon to look again for a transaction that is in the log and not yet visible.
const VISIBILITY_PAUSE: Duration = Duration::from_millis(1);

const AUDIT_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) enum Capture {
    /// The slot is new. The rows from before it go first, in order of id.
    Backlog {
        highest_id: i64,
    },
    /// The slot has every row that is in the table.
    Trusted,
    Following(Following),
}

pub(crate) struct Following {
    feed: Feed,
    /// The rows that the feed has told of and that are not done.
    queue: VecDeque<Insert>,
    /// The ids of the first of them, which the round under way was given.
    offered: Vec<i64>,
    /// Where the log ended when the stream began. No row that commits later can have been cleared before its turn.
    began_at: PgLsn,
    witness: Option<Witness>,
    next_audit: Instant,
}

/// A row that was in the table when the log ended at `position`.
#[derive(Clone, Copy)]
struct Witness {
    id: i64,
    /// Its transaction, which tells it from a later row with the same id.
    xmin: u32,
    position: PgLsn,
}

impl Capture {
    pub(super) async fn start(session: &Session, outbox: &Outbox) -> Result<Self> {
        slot::free(session, outbox).await?;
        if slot::is_trusted(session, outbox, outbox.publication(session).await?.1).await? {
            return Ok(Self::Trusted);
        }
        Ok(Self::Backlog { highest_id: slot::recreate(session, outbox).await? })
    }

    pub(super) async fn next(
        &mut self,
        env: &Env,
        database: &Database,
        session: &Session,
        outbox: &Outbox,
    ) -> Result<Vec<i64>> {
        loop {
            *self = match self {
                Self::Backlog { highest_id } => {
                    let ids = lowest_ids(session, outbox, *highest_id).await?;
                    if !ids.is_empty() {
                        return Ok(ids);
                    }
                    slot::record_trust(session, outbox, Some(outbox.publication(session).await?.1)).await?;
                    Self::Trusted
                }
                Self::Trusted => Self::Following(Following::start(env, database, session, outbox).await?),
                Self::Following(following) => return following.next(session, outbox).await,
            }
        }
    }

    pub(super) fn done(&mut self, left: &[i64], missing: &[i64]) {
        if let Self::Following(following) = self {
            following.done(left, missing);
        }
    }

    pub(super) async fn wait(&mut self) {
        match self {
            Self::Following(Following { feed, queue, .. }) if queue.is_empty() => {
                queue.extend(feed.inserts.recv().await)
            }
            _ => tokio::time::sleep(VISIBILITY_PAUSE).await,
        }
    }
}

impl Following {
    async fn start(env: &Env, database: &Database, session: &Session, outbox: &Outbox) -> Result<Self> {
        let gone = || Error::Outage(format!("the replication slot {} is gone", outbox.slot));
        let position = slot::confirmed_position(session, outbox).await?.ok_or_else(gone)?;
        let began_at = session.value("SELECT pg_current_wal_insert_lsn()", &[]).await?;
        let mut stream = Replication::open(env, database, &session.host).await?;
        stream.start(&outbox.slot, &outbox.publication(session).await?.0).await?;
        let feed = Feed::follow(stream, outbox.oid, position);
        Ok(Self {
            feed,
            queue: VecDeque::new(),
            offered: Vec::new(),
            began_at,
            witness: None,
            next_audit: Instant::now(),
        })
    }

    async fn next(&mut self, session: &Session, outbox: &Outbox) -> Result<Vec<i64>> {
        // Whatever ended the stream, the checks of a new session tell whether it is for good.
        self.feed.check().await.map_err(|error| Error::Outage(error.to_string()))?;
        // Read first, so that every row from before it is among those taken next.
        let passed = self.feed.passed();
        while self.queue.len() < ROUND_ROWS
            && let Ok(insert) = self.feed.inserts.try_recv()
        {
            self.queue.push_back(insert);
        }
        let finished = self.queue.front().map_or(passed, |insert| insert.after);
        self.feed.confirm(finished);
        self.audit(session, outbox, finished).await?;

        // A commit is in the log before others can see it, and for long if it waits for a synchronous standby. Read
        // too early, its rows would pass for ones that were cleared.
        let snapshot = Snapshot::take(session).await?;
        let visible = self.queue.iter().take_while(|insert| snapshot.sees(insert.xid));
        let ids = ids_of(session, outbox, visible.map(|insert| &insert.name).collect()).await?;
        self.forget(ids.iter().map(Option::is_none), true);
        // Two names lead to one row if a row was copied with its stamp. The second leads on once that row has gone.
        let mut seen = HashSet::new();
        self.offered = ids.into_iter().flatten().take_while(|id| seen.insert(*id)).collect();
        Ok(self.offered.clone())
    }

    fn done(&mut self, left: &[i64], missing: &[i64]) {
        let mut offered = std::mem::take(&mut self.offered);
        let (left, missing) = (HashSet::<_>::from_iter(left), HashSet::<_>::from_iter(missing));
        self.forget(offered.iter().map(|id| missing.contains(id)), true);
        offered.retain(|id| !missing.contains(id));
        self.forget(offered.iter().map(|id| left.contains(id)), false);
    }

    /// Takes those of the first rows out of the queue for which `is_gone` says so. They `were_missing` from the table,
    /// or else the relay has taken them from it.
    fn forget(&mut self, mut is_gone: impl Iterator<Item = bool>, were_missing: bool) {
        let mut unpublished = 0;
        self.queue.retain(|insert| {
            let is_gone = is_gone.next().unwrap_or(false);
            unpublished += usize::from(is_gone && were_missing && insert.commit > self.began_at);
            !is_gone
        });
        if unpublished > 0 {
            tracing::warn!(
                "rows were deleted before their turn, and are not published: {unpublished}; leave deleting to the relay"
            );
        }
    }

    /// Notices rows that the slot will never tell of, as when somebody has advanced it, and then has it made anew.
    async fn audit(&mut self, session: &Session, outbox: &Outbox, finished: PgLsn) -> Result<()> {
        if Instant::now() < self.next_audit || self.witness.is_some_and(|witness| finished < witness.position) {
            return Ok(());
        }
        let Outbox { table, id_column, .. } = outbox;
        if let Some(Witness { id, xmin, .. }) = self.witness {
            let is_left = format!("SELECT FROM {table} WHERE {id_column} = $1::bigint AND xmin::text::oid = $2");
            if session.row(&is_left, &[&id, &xmin]).await?.is_some() {
                slot::record_trust(session, outbox, None).await?;
                return Err(Error::Outage(format!("the replication slot has passed row {id} by, and is made anew")));
            }
        }
        let lowest = format!(
            "SELECT t.{id_column}::bigint, t.xmin::text::oid, pg_current_wal_insert_lsn()
             FROM {table} t ORDER BY t.{id_column} LIMIT 1"
        );
        let lowest = session.row(&lowest, &[]).await?;
        self.witness = lowest.map(|row| Witness { id: row.get(0), xmin: row.get(1), position: row.get(2) });
        self.next_audit = Instant::now() + AUDIT_INTERVAL;
        Ok(())
    }
}

/// The id of each row, or none for a stamp that no row has.
async fn ids_of(session: &Session, outbox: &Outbox, names: Vec<&RowName>) -> Result<Vec<Option<i64>>> {
    let split = |name| match name {
        &RowName::Id(id) => (Some(id), None),
        RowName::Stamp(stamp) => (None, Some(stamp.as_str())),
    };
    let (ids, stamps): (Vec<_>, Vec<_>) = names.into_iter().map(split).unzip();
    if stamps.iter().all(Option::is_none) {
        return Ok(ids);
    }
    let Outbox { table, id_column, .. } = outbox;
    let look_up = format!(
        "SELECT coalesce(
            named.id, (SELECT t.{id_column}::bigint FROM {table} t WHERE t.tidelog_stamp = named.stamp::uuid LIMIT 1))
         FROM unnest($1::bigint[], $2::text[]) WITH ORDINALITY named (id, stamp, n) ORDER BY n"
    );
    session.column(&look_up, &[&ids, &stamps]).await
}

/// Which transactions have ended. The stream has only the low 32 bits of their ids.
struct Snapshot {
    /// This one and all later ones have not.
    horizon: u32,
    running: Vec<u32>,
}

impl Snapshot {
    async fn take(session: &Session) -> Result<Self> {
        // The type `oid` is the unsigned one of 32 bits.
        let take = "
            SELECT ARRAY(SELECT pg_snapshot_xip(now)::xid::text::oid) || pg_snapshot_xmax(now)::xid::text::oid
            FROM pg_current_snapshot() now";
        let mut running: Vec<u32> = session.value(take, &[]).await?;
        Ok(Self { horizon: running.pop().expect("the query appends it"), running })
    }

    fn sees(&self, xid: u32) -> bool {
        xid.wrapping_sub(self.horizon).cast_signed() < 0 && !self.running.contains(&xid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_holds_across_the_wraparound_of_transaction_ids() {
        let snapshot = Snapshot { horizon: 5, running: vec![u32::MAX] };
        assert_eq!([u32::MAX - 1, u32::MAX, 4, 5, 6].map(|xid| snapshot.sees(xid)), [true, false, true, false, false]);
    }
}
