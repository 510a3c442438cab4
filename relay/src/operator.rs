//! What an operator sees of an outbox, and does about the rows that are set aside. It needs no relay to be running.

use tidelog_env::Env;

use crate::lease::holder;
use crate::outbox::{Layout, Outbox};
use crate::postgres::{Database, Session};
use crate::{Error, Result};

/// How many refused rows a status lists.
const LISTED_ROWS: usize = 100;

/// An outbox as it is now.
#[derive(Debug, serde::Serialize)]
pub struct Status {
    /// With its schema.
    pub table: String,
    /// Its id.
    pub outbox_id: String,
    /// The server's process for the relay that works, if one does.
    pub relay_backend: Option<i32>,
    /// Rows in the outbox.
    pub pending_rows: i64,
    /// Rows that are set aside with a reason.
    pub refused_rows: i64,
    /// Rows that are set aside behind those, or that are released and not yet published.
    pub waiting_rows: i64,
    /// Its replication slot, if it has one.
    pub slot: Option<Slot>,
    /// The first hundred of the refused rows.
    pub refused: Vec<AsideRow>,
}

/// A replication slot.
#[derive(Debug, serde::Serialize)]
pub struct Slot {
    /// Its name.
    pub name: String,
    /// How much log the server keeps for it.
    pub retained_bytes: u64,
}

/// A row that was refused. Its topic and key are cut short and escaped.
#[derive(Debug, serde::Serialize)]
pub struct AsideRow {
    /// The id that it had in the outbox.
    pub id: i64,
    /// Its topic.
    pub topic: Option<String>,
    /// Its key.
    pub key: Option<String>,
    /// Why it cannot be published.
    pub reason: String,
}

/// A connection to one outbox.
pub struct Operator {
    session: Session,
    outbox: Outbox,
}

impl Operator {
    /// Connects, and checks the outbox as a relay would.
    pub async fn open(env: &Env, database: &Database, layout: &Layout) -> Result<Self> {
        let session = Session::open(env, database).await?;
        Ok(Self { outbox: Outbox::open(&session, layout).await?, session })
    }

    /// Counts the rows, and lists the refused ones.
    pub async fn status(&self) -> Result<Status> {
        let Self { session, outbox: outbox @ Outbox { table, aside, .. } } = self;
        let is_ours = outbox.is_ours();
        let count = format!(
            "SELECT ARRAY[(SELECT count(*) FROM {table}), count(reason), count(*) - count(reason)]
             FROM {aside} WHERE {is_ours}"
        );
        let counts: Vec<i64> = session.value(&count, &[]).await?;
        let retained = "
            SELECT coalesce(pg_current_wal_lsn() - restart_lsn, 0)::bigint
            FROM pg_replication_slots WHERE slot_name = $1";
        let retained: Option<i64> = session.column(retained, &[&outbox.slot]).await?.pop();
        let list = format!(
            "SELECT id, convert_to(left(topic, 64), current_setting('server_encoding')), substr(key, 1, 64),
                left(reason, 1000)
             FROM {aside} WHERE {is_ours} AND reason IS NOT NULL ORDER BY position LIMIT {LISTED_ROWS}"
        );
        let listed = session.rows(&list, &[]).await?.into_iter().map(|row| {
            let text =
                |index| Some(String::from_utf8_lossy(row.get::<_, Option<_>>(index)?).escape_debug().to_string());
            AsideRow { id: row.get(0), topic: text(1), key: text(2), reason: row.get(3) }
        });
        Ok(Status {
            table: table.clone(),
            outbox_id: outbox.id.clone(),
            relay_backend: session.column(&format!("SELECT pid FROM ({}) holder", holder(outbox)), &[]).await?.pop(),
            pending_rows: counts[0],
            refused_rows: counts[1],
            waiting_rows: counts[2],
            slot: retained.map(|bytes| Slot { name: outbox.slot.clone(), retained_bytes: bytes.max(0).unsigned_abs() }),
            refused: listed.collect(),
        })
    }

    /// Has the relay try the refused rows with these `ids` again, or all of them. Returns how many that is.
    pub async fn retry(&self, ids: Option<&[i64]>) -> Result<u64> {
        self.change(&format!("UPDATE {} SET reason = NULL", self.outbox.aside), ids).await
    }

    /// Deletes the refused rows with these `ids` for good, which lets their keys go on. Returns how many that is.
    pub async fn discard(&self, ids: &[i64]) -> Result<u64> {
        self.change(&format!("DELETE FROM {}", self.outbox.aside), Some(ids)).await
    }

    /// Changes all of the rows or none.
    async fn change(&self, change: &str, ids: Option<&[i64]>) -> Result<u64> {
        let Self { session, outbox } = self;
        let refused = format!("{} AND reason IS NOT NULL", outbox.is_ours());
        let strangers = format!("SELECT unnest($1::bigint[]) EXCEPT SELECT id FROM {} WHERE {refused}", outbox.aside);
        if let Some(id) = session.column::<i64>(&strangers, &[&ids.unwrap_or_default()]).await?.pop() {
            return Err(Error::Setup(format!(
                "row {id} is not one of those that `tidelog relay status` lists as refused"
            )));
        }
        let change = format!(
            "WITH changed AS ({change} WHERE {refused} AND ($1::bigint[] IS NULL OR id = ANY ($1)) RETURNING id)
             SELECT count(*) FROM changed"
        );
        session.value(&change, &[&ids]).await.map(i64::unsigned_abs)
    }
}
