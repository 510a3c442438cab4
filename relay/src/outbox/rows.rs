//! Reading rows, and clearing or setting them aside afterwards.

use bytes::Bytes;
use tidelog_proto::limits::MESSAGE_BYTES;

use super::Outbox;
use crate::Result;
use crate::postgres::Session;
use crate::round::{Fate, Key};

/// A read ends with the row that takes it past this size.
const READ_BYTES: usize = 8 << 20;

/// Which table a row is in, and so what its *handle* is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// The handle is the row's id.
    Outbox,
    /// The handle is its position.
    Aside,
}

pub(crate) struct Row {
    pub(crate) handle: i64,
    pub(crate) id: i64,
    pub(crate) key: Option<Key>,
    /// Whether earlier rows of its key are set aside.
    pub(crate) is_behind: bool,
    pub(crate) size_bytes: u64,
    /// A row that is too large for a message stays on the server.
    pub(crate) fields: Option<Fields>,
}

#[derive(Default)]
pub(crate) struct Fields {
    pub(crate) topic: Option<Bytes>,
    pub(crate) key: Option<Bytes>,
    pub(crate) body: Option<Bytes>,
    pub(crate) headers: Option<Bytes>,
}

pub(super) struct Column {
    pub(super) sql: String,
    pub(super) is_bytes: bool,
}

pub(super) struct Columns {
    pub(super) topic: Column,
    pub(super) key: Column,
    pub(super) body: Column,
    pub(super) headers: Column,
    /// Text in such a database is any bytes, and converting it could fail.
    pub(super) is_unencoded: bool,
}

impl Columns {
    pub(super) fn of_aside(is_unencoded: bool) -> Self {
        let [topic, key, body, headers] = [("topic", false), ("key", true), ("body", true), ("headers", false)]
            .map(|(name, is_bytes)| Column { sql: name.to_owned(), is_bytes });
        Self { topic, key, body, headers, is_unencoded }
    }

    /// A `bytea` as it is, and any other type as its text.
    fn bytes(&self, Column { sql, is_bytes }: &Column) -> String {
        let encoding = if self.is_unencoded { "SQL_ASCII" } else { "UTF8" };
        if *is_bytes { format!("{sql}::bytea") } else { format!("convert_to({sql}::text, '{encoding}')") }
    }
}

impl Outbox {
    /// Reads the rows that `handles` name, in that order, until they fill a read. Returns those, and the handles on
    /// the way whose rows are not there.
    pub(crate) async fn read(&self, session: &Session, place: Place, handles: &[i64]) -> Result<(Vec<Row>, Vec<i64>)> {
        let Self { table, id_column, aside, .. } = self;
        let is_ours = self.is_ours();
        let (columns, id, named, is_behind) = match place {
            Place::Outbox => (
                &self.columns,
                id_column.as_str(),
                format!("{table} AS source WHERE source.{id_column}"),
                format!("(SELECT true FROM {aside} a WHERE {is_ours} AND sha256(a.key) = sha256(walk.key) LIMIT 1)"),
            ),
            Place::Aside => (&self.aside_columns, "id", format!("{aside} WHERE position"), "NULL".into()),
        };
        let [topic, key, body, headers] =
            [&columns.topic, &columns.key, &columns.body, &columns.headers].map(|column| columns.bytes(column));
        // Only recursion stops at a size without first making every row into bytes. `OFFSET 0` has that done once.
        let read = format!(
            "WITH RECURSIVE walk (n, total, size, id, topic, key, body, headers) AS (
                SELECT 0, 0::bigint, 0::bigint, NULL::bigint, NULL::bytea, NULL::bytea, NULL::bytea, NULL::bytea
                UNION ALL
                SELECT n + 1, total + sized.size, sized.size, found.* FROM walk
                LEFT JOIN LATERAL (
                    SELECT {id}::bigint, {topic}, {key}, {body}, {headers}
                    FROM {named} = ($1::bigint[])[walk.n + 1] OFFSET 0
                ) found (id, topic, key, body, headers) ON true,
                LATERAL (
                    SELECT coalesce(length(found.topic), 0)::bigint + coalesce(length(found.key), 0)
                        + coalesce(length(found.body), 0) + coalesce(length(found.headers), 0)
                ) sized (size)
                WHERE n < cardinality($1) AND total < {READ_BYTES}
            )
            SELECT ($1)[n], walk.id, sha256(walk.key), {is_behind} IS NOT NULL, size, fit.* FROM walk
            LEFT JOIN LATERAL (SELECT true, topic, key, body, headers WHERE size <= {MESSAGE_BYTES}) fit ON true
            WHERE n > 0"
        );
        let (mut rows, mut missing) = (Vec::new(), Vec::new());
        for (row, &handle) in session.rows(&read, &[&handles]).await?.into_iter().zip(handles) {
            assert_eq!(row.get::<_, i64>(0), handle, "a recursive query yields its rows step by step");
            let Some(id) = row.get(1) else {
                missing.push(handle);
                continue;
            };
            let field = |index| row.get::<_, Option<&[u8]>>(index).map(Bytes::copy_from_slice);
            let fields = row.get::<_, Option<bool>>(5);
            let fields = fields.map(|_| Fields { topic: field(6), key: field(7), body: field(8), headers: field(9) });
            let (key, size_bytes) = (field(2).map(Key), row.get::<_, i64>(4).unsigned_abs());
            rows.push(Row { handle, id, key, is_behind: row.get(3), size_bytes, fields });
        }
        Ok((rows, missing))
    }

    /// Deletes rows whose messages are confirmed. Safe to repeat.
    pub(crate) async fn clear(&self, session: &Session, place: Place, handles: &[i64]) -> Result<()> {
        let delete = match place {
            Place::Outbox => format!("DELETE FROM {} WHERE {} = ANY ($1::bigint[])", self.table, self.id_column),
            Place::Aside => format!("DELETE FROM {} WHERE position = ANY ($1)", self.aside),
        };
        session.rows(&delete, &[&handles]).await.map(drop)
    }

    /// Sets aside the rows that were refused, with their reasons, and those that are behind one. It is one step.
    pub(crate) async fn set_aside(&self, session: &Session, place: Place, fates: &[(i64, Fate)]) -> Result<()> {
        let held = fates.iter().filter_map(|(handle, fate)| match fate {
            Fate::Refused(reason) => Some((*handle, Some(reason.as_str()))),
            Fate::Behind if place == Place::Outbox => Some((*handle, None)),
            _ => None,
        });
        let (handles, reasons): (Vec<_>, Vec<_>) = held.unzip();
        if handles.is_empty() {
            return Ok(());
        }
        let Self { oid, table, id_column, aside, columns, .. } = self;
        let held = "unnest($1::bigint[], $2::text[]) WITH ORDINALITY held (handle, reason, n)";
        let (key, body) = (columns.bytes(&columns.key), columns.bytes(&columns.body));
        let [topic, headers] = [&columns.topic, &columns.headers].map(|Column { sql, is_bytes }| {
            if *is_bytes { format!("encode({sql}, 'escape')") } else { format!("{sql}::text") }
        });
        let statement = match place {
            Place::Outbox => format!(
                "WITH moved (id, topic, key, body, headers) AS (
                    DELETE FROM {table} WHERE {id_column} = ANY ($1::bigint[])
                    RETURNING {id_column}, {topic}, {key}, {body}, {headers}
                )
                INSERT INTO {aside} (outbox, id, topic, key, body, headers, reason)
                SELECT '{oid}', moved.*, reason FROM moved JOIN {held} ON handle = id ORDER BY n"
            ),
            Place::Aside => format!(
                "UPDATE {aside} SET reason = held.reason FROM {held} WHERE position = ANY ($1) AND position = handle"
            ),
        };
        session.rows(&statement, &[&handles, &reasons]).await.map(drop)
    }
}
