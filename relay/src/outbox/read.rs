//! Reading the rows of a round.

use bytes::Bytes;
use tidelog_proto::limits::MESSAGE_BYTES;

use super::columns::{Columns, Content};
use super::{Outbox, Place};
use crate::postgres::Session;
use crate::round::Key;
use crate::{Error, Result};

/// A read ends with the row that takes it past this size.
const READ_BYTES: usize = 8 << 20;

pub(crate) struct Row {
    pub(crate) handle: i64,
    pub(crate) id: i64,
    /// The UUID that tells it from every other row that has had, or will have, the same id.
    pub(crate) stamp: String,
    pub(crate) key: Option<Key>,
    /// Whether earlier rows of its key are set aside.
    pub(crate) is_behind: bool,
    pub(crate) size_bytes: u64,
    /// A row that is too large for a message stays on the server.
    pub(crate) fields: Option<Fields>,
    /// Why its text cannot be had in UTF-8.
    pub(crate) text_flaw: Option<String>,
}

#[derive(Default)]
pub(crate) struct Fields {
    pub(crate) topic: Option<Bytes>,
    pub(crate) key: Option<Bytes>,
    pub(crate) body: Option<Bytes>,
    pub(crate) headers: Option<Bytes>,
}

/// The outcome for the first of the handles that were asked for. There is at least one.
pub(crate) struct Read {
    pub(super) place: Place,
    /// How the rows were read, which is also how they are set aside.
    pub(super) columns: Columns,
    pub(crate) rows: Vec<Row>,
    /// The handles whose rows are not there.
    pub(crate) missing: Vec<i64>,
}

impl Outbox {
    /// Reads the rows that `handles` name, in that order, until they fill a read.
    ///
    /// Text that cannot be converted to UTF-8 fails the whole statement, which does not say in which row it was. So
    /// the read is halved until it ends before that row, and the row gets a read of its own once it is the first.
    pub(crate) async fn read(&self, session: &Session, place: Place, mut handles: &[i64]) -> Result<Read> {
        loop {
            match (self.read_as(session, place, self.columns_of(place).clone(), handles).await, handles) {
                (Err(Error::Encoding(_)), &[handle]) => return self.read_unconvertible(session, place, handle).await,
                (Err(Error::Encoding(_)), _) => handles = &handles[..handles.len() / 2],
                (read, _) => return read,
            }
        }
    }

    /// Finds which of a row's columns cannot be converted, and reads the row with those as they are.
    async fn read_unconvertible(&self, session: &Session, place: Place, handle: i64) -> Result<Read> {
        let ((table, handle_column), mut columns) = (self.table_of(place), self.columns_of(place).clone());
        let mut flaw = None;
        for (part, column) in columns.parts_mut() {
            let convert = format!("SELECT length({}) FROM {table} WHERE {handle_column} = $1::bigint", column.bytes());
            match session.rows(&convert, &[&handle]).await {
                Err(Error::Encoding(why)) => {
                    flaw.get_or_insert(format!("the text of the {part} cannot be converted to UTF-8: {why}"));
                    column.content = Content::Unconverted;
                }
                other => drop(other?),
            }
        }
        let mut read = self.read_as(session, place, columns, &[handle]).await?;
        if let Some(row) = read.rows.first_mut() {
            row.text_flaw = flaw;
        }
        Ok(read)
    }

    async fn read_as(&self, session: &Session, place: Place, columns: Columns, handles: &[i64]) -> Result<Read> {
        let found = session.rows(&self.read_sql(place, &columns), &[&handles]).await?;
        let (mut rows, mut missing) = (Vec::new(), Vec::new());
        for (row, &handle) in found.into_iter().zip(handles) {
            assert_eq!(row.get::<_, i64>(0), handle, "a recursive query yields its rows step by step");
            let Some(id) = row.get(1) else {
                missing.push(handle);
                continue;
            };
            let field = |index| row.get::<_, Option<&[u8]>>(index).map(Bytes::copy_from_slice);
            let fields = row.get::<_, Option<bool>>(6);
            let fields = fields.map(|_| Fields { topic: field(7), key: field(8), body: field(9), headers: field(10) });
            let text_flaw = fields.as_ref().filter(|_| place == Place::Aside).and_then(|it| self.uncorrected(it));
            let (key, size_bytes) = (field(3).map(Key), row.get::<_, i64>(5).unsigned_abs());
            rows.push(Row { handle, id, stamp: row.get(2), key, is_behind: row.get(4), size_bytes, fields, text_flaw });
        }
        Ok(Read { place, columns, rows, missing })
    }

    /// A key or body that could not be converted was set aside as it was. A retry must not pass that off as UTF-8.
    fn uncorrected(&self, Fields { key, body, .. }: &Fields) -> Option<String> {
        [("key", &self.columns.key, key), ("body", &self.columns.body, body)]
            .into_iter()
            .filter(|(_, column, _)| column.content == Content::Text)
            .find(|(.., value)| value.as_deref().is_some_and(|bytes| str::from_utf8(bytes).is_err()))
            .map(|(part, ..)| format!("the {part} is not UTF-8; set it to convert_to('its right text', 'UTF8')"))
    }

    fn read_sql(&self, place: Place, columns: &Columns) -> String {
        let (Self { aside, .. }, is_ours, (table, handle)) = (self, self.is_ours(), self.table_of(place));
        let (id, is_behind) = match place {
            Place::Outbox => (
                handle,
                format!("(SELECT true FROM {aside} a WHERE {is_ours} AND sha256(a.key) = sha256(walk.key) LIMIT 1)"),
            ),
            Place::Aside => ("id", "NULL".into()),
        };
        let Columns { topic, key, body, headers, stamp } = columns;
        let [topic, key, body, headers] = [topic, key, body, headers].map(|column| column.bytes());
        // Only recursion stops at a size without first making every row into bytes. `OFFSET 0` has that done once.
        format!(
            "WITH RECURSIVE walk (n, total, size, id, stamp, topic, key, body, headers) AS (
                SELECT 0, 0::bigint, 0::bigint, NULL::bigint, NULL::text,
                    NULL::bytea, NULL::bytea, NULL::bytea, NULL::bytea
                UNION ALL
                SELECT n + 1, total + sized.size, sized.size, found.* FROM walk
                LEFT JOIN LATERAL (
                    SELECT {id}::bigint, {stamp}, {topic}, {key}, {body}, {headers}
                    FROM {table} AS source WHERE source.{handle} = ($1::bigint[])[walk.n + 1] OFFSET 0
                ) found (id, stamp, topic, key, body, headers) ON true,
                LATERAL (
                    SELECT coalesce(length(found.topic), 0)::bigint + coalesce(length(found.key), 0)
                        + coalesce(length(found.body), 0) + coalesce(length(found.headers), 0)
                ) sized (size)
                WHERE n < cardinality($1) AND total < {READ_BYTES}
            )
            SELECT ($1)[n], walk.id, stamp, sha256(walk.key), {is_behind} IS NOT NULL, size, fit.* FROM walk
            LEFT JOIN LATERAL (SELECT true, topic, key, body, headers WHERE size <= {MESSAGE_BYTES}) fit ON true
            WHERE n > 0"
        )
    }
}
