//! Which relay works, and which stand by.
//!
//! The one that works holds an advisory lock, in the session that it does all its work through. A relay that dies
//! loses the lock with its connection. One that freezes or is cut off has its session ended by a standby, once it has
//! been silent for [`SILENCE`]. Either way it can no longer clear a row.
//!
//! It can still reach a broker. What it would send there is a prefix of what its successor sends, under the same ids,
//! so that does no harm while the ids are remembered. For the time after that, it sends nothing later than
//! [`SEND_TIME`] and [`DELIVERY_TIME`] after it last saw that it holds the lock.

use std::time::Duration;

use tokio::time::Instant;

use crate::outbox::{Outbox, column_types};
use crate::postgres::Session;
use crate::{Error, Result};

/// How long after a renewal a wave may start.
const SEND_TIME: Duration = Duration::from_secs(4);

/// How long a wave is tried.
pub(crate) const DELIVERY_TIME: Duration = Duration::from_secs(3);

/// A relay that works is never silent for longer than the two times above, or than its poll interval.
const SILENCE: Duration = Duration::from_secs(10);

/// The first half of the lock's key, "tide" in ASCII. The second is the table's oid.
const LOCK_CLASS: u32 = 0x7469_6465;

pub(crate) struct Lease {
    /// The server's process for the session that holds the lock.
    backend: i32,
}

impl Lease {
    /// Takes the lock if it is free.
    pub(crate) async fn try_take(session: &Session, outbox: &Outbox) -> Result<Option<Self>> {
        let take = format!("SELECT pg_backend_pid() WHERE pg_try_advisory_lock({LOCK_CLASS}, $1::oid::int)");
        Ok(session.column(&take, &[&outbox.oid]).await?.pop().map(|backend| Self { backend }))
    }

    /// Ends the holder's session if that has been waiting for its relay too long, and says whether it did.
    pub(crate) async fn depose_if_silent(session: &Session, outbox: &Outbox) -> Result<bool> {
        let depose = format!(
            "SELECT pg_terminate_backend(pid) FROM ({}) holder
             WHERE wait_event_type = 'Client' AND state_change < now() - make_interval(secs => $1)",
            holder(outbox)
        );
        Ok(session.column(&depose, &[&SILENCE.as_secs_f64()]).await?.contains(&true))
    }

    /// Comes between reading rows and publishing them, and returns until when they may be sent.
    ///
    /// A row is visible before it is durable if its writer has `synchronous_commit` off, and a crash could undo it
    /// after it was published. Locking a row makes this a commit that is logged after theirs, and is flushed.
    ///
    /// It also fails if the table is not as it was when it was opened, since the rows may then have been misread.
    pub(crate) async fn renew(&self, session: &Session, outbox: &Outbox) -> Result<Instant> {
        let asked_at = Instant::now();
        let renew = format!(
            "SELECT pg_backend_pid() FROM {}
             WHERE {} AND outbox = to_regclass($1) AND id::text = $2 AND {} = $3 FOR UPDATE",
            outbox.registry,
            outbox.is_ours(),
            column_types(outbox.oid)
        );
        match session.column::<i32>(&renew, &[&outbox.table, &outbox.id, &outbox.column_types]).await?.pop() {
            Some(backend) if backend == self.backend => Ok(asked_at + SEND_TIME),
            Some(_) => Err(Error::Setup("a pooler shares the relay's session; connect to PostgreSQL directly".into())),
            None => Err(Error::Outage(format!("table {} has been altered or replaced", outbox.table))),
        }
    }
}

/// A query for the row of `pg_stat_activity` whose session holds the lock.
pub(crate) fn holder(outbox: &Outbox) -> String {
    format!(
        "SELECT a.* FROM pg_locks l JOIN pg_stat_activity a ON a.pid = l.pid AND a.datid = l.database
         WHERE l.locktype = 'advisory' AND l.classid = {LOCK_CLASS} AND l.objid = '{}' AND l.objsubid = 2 AND l.granted
           AND a.datname = current_database()",
        outbox.oid
    )
}
