//! Which rows are next. A source names them, in the order in which to publish them; their content is in the tables.

mod capture;
mod feed;
mod polling;
mod released;
mod slot;

use tidelog_env::Env;

use self::capture::Capture;
use self::polling::Polling;
pub(crate) use self::released::Released;
use crate::Result;
use crate::outbox::{Mode, Outbox};
use crate::postgres::{Database, Replication, Session};

/// The most rows of a round. A partition remembers at least this many ids, so it can tell a whole round's repeat.
const ROUND_ROWS: usize = 1_000;

/// The source of the outbox's rows.
pub(crate) enum Source {
    Poll(Polling),
    Capture(Box<Capture>),
}

impl Source {
    /// Fails if `mode` could not work, so that a standby says so now and not when it is needed.
    pub(crate) async fn check(
        env: &Env,
        database: &Database,
        session: &Session,
        outbox: &Outbox,
        mode: Mode,
    ) -> Result<()> {
        if mode == Mode::Poll {
            return outbox.check_ids_rise(session).await;
        }
        outbox.publication(session).await?;
        let advice = "--mode cdc needs a user with REPLICATION (ALTER ROLE ... REPLICATION) and a free WAL sender";
        Replication::open(env, database, &session.host).await.map(drop).map_err(|error| error.during(advice))
    }

    /// Only the holder of the lease may.
    pub(crate) async fn start(session: &Session, outbox: &Outbox, mode: Mode) -> Result<Self> {
        if mode == Mode::Cdc {
            return Ok(Self::Capture(Box::new(Capture::start(session, outbox).await?)));
        }
        if slot::confirmed_position(session, outbox).await?.is_some() {
            let drop = format!("SELECT pg_drop_replication_slot('{}')", outbox.slot);
            tracing::warn!("the slot of --mode cdc keeps the server's log from being removed; run: {drop}");
        }
        Ok(Self::Poll(Polling::start(session, outbox).await?))
    }

    /// The ids for a round. They come again until they are [done](Self::done).
    pub(crate) async fn next(
        &mut self,
        env: &Env,
        database: &Database,
        session: &Session,
        outbox: &Outbox,
    ) -> Result<Vec<i64>> {
        match self {
            Self::Poll(polling) => polling.next(session, outbox).await,
            Self::Capture(capture) => capture.next(env, database, session, outbox).await,
        }
    }

    /// These rows have `left` the table, and those were `missing` from it.
    pub(crate) fn done(&mut self, left: &[i64], missing: &[i64]) {
        if let Self::Capture(capture) = self {
            capture.done(left, missing);
        }
    }

    /// Waits until there may be more rows. Safe to cancel.
    pub(crate) async fn wait(&mut self, session: &Session) {
        match self {
            Self::Poll(polling) => polling.wait(session).await,
            Self::Capture(capture) => capture.wait().await,
        }
    }
}

async fn lowest_ids(session: &Session, outbox: &Outbox, up_to: i64) -> Result<Vec<i64>> {
    let Outbox { table, id_column: id, .. } = outbox;
    let lowest =
        format!("SELECT t.{id}::bigint FROM {table} t WHERE t.{id} <= $1::bigint ORDER BY t.{id} LIMIT {ROUND_ROWS}");
    session.column(&lowest, &[&up_to]).await
}
