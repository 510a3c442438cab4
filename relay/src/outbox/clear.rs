//! Clearing rows, or setting them aside, after a round.
//!
//! The table may have been truncated or restored since the rows were read, and their handles be those of new rows. So
//! a row is named here by its stamp too.

use super::read::{Read, Row};
use super::{Outbox, Place};
use crate::Result;
use crate::postgres::Session;
use crate::round::Fate;

/// Rows whose messages are confirmed.
pub(crate) struct Confirmed {
    place: Place,
    handles: Vec<i64>,
    stamps: Vec<String>,
}

impl Confirmed {
    /// `fates` has one for each of the rows.
    pub(crate) fn among(read: &Read, fates: &[Fate]) -> Self {
        let confirmed = read.rows.iter().zip(fates).filter(|(_, fate)| **fate == Fate::Confirmed);
        let (handles, stamps) = confirmed.map(|(row, _)| (row.handle, row.stamp.clone())).unzip();
        Self { place: read.place, handles, stamps }
    }
}

impl Outbox {
    /// Deletes the rows. Safe to repeat.
    pub(crate) async fn clear(
        &self,
        session: &Session,
        Confirmed { place, handles, stamps }: &Confirmed,
    ) -> Result<()> {
        if handles.is_empty() {
            return Ok(());
        }
        let delete = format!("DELETE FROM {} WHERE {}", self.table_of(*place).0, self.is_named(*place));
        session.rows(&delete, &[handles, stamps]).await.map(drop)
    }

    /// Sets aside the rows that were refused, with their reasons, and those that are behind one. It is one step.
    pub(crate) async fn set_aside(&self, session: &Session, read: &Read, fates: &[Fate]) -> Result<()> {
        let Read { place, columns, rows, .. } = read;
        let held = rows.iter().zip(fates).filter_map(|(Row { handle, stamp, .. }, fate)| match fate {
            Fate::Refused(reason) => Some((*handle, stamp.as_str(), Some(self.storable(reason)))),
            Fate::Behind if *place == Place::Outbox => Some((*handle, stamp.as_str(), None)),
            _ => None,
        });
        let (handles, stamps, reasons): (Vec<_>, Vec<_>, Vec<_>) = held.collect();
        if handles.is_empty() {
            return Ok(());
        }
        let (Self { oid, table, id_column, aside, .. }, is_named) = (self, self.is_named(*place));
        let held = "unnest($1::bigint[], $3::text[]) WITH ORDINALITY held (handle, reason, n)";
        let (topic, key, body, headers) =
            (columns.topic.text(), columns.key.bytes(), columns.body.bytes(), columns.headers.text());
        let (stamp, stamp_column) = if self.is_stamped { (", tidelog_stamp", ", stamp") } else { ("", "") };
        let statement = match place {
            Place::Outbox => format!(
                "WITH moved (id, topic, key, body, headers) AS (
                    DELETE FROM {table} WHERE {is_named}
                    RETURNING {id_column}, {topic}, {key}, {body}, {headers}{stamp}
                )
                INSERT INTO {aside} (outbox, id, topic, key, body, headers{stamp_column}, reason)
                SELECT '{oid}', moved.*, reason FROM moved JOIN {held} ON handle = id ORDER BY n"
            ),
            Place::Aside => {
                format!("UPDATE {aside} SET reason = held.reason FROM {held} WHERE {is_named} AND position = handle")
            }
        };
        session.rows(&statement, &[&handles, &stamps, &reasons]).await.map(drop)
    }

    /// The condition for the rows with the handles `$1` and the stamps `$2`. `IS TRUE` keeps the planner from making
    /// a join of it, so the rows are found by their handles and then looked up in a hash table.
    fn is_named(&self, place: Place) -> String {
        let (handle, stamp) = (self.table_of(place).1, &self.columns_of(place).stamp);
        format!(
            "{handle} = ANY ($1::bigint[])
             AND (({handle}::bigint, {stamp}) IN (SELECT * FROM unnest($1, $2::text[]))) IS TRUE"
        )
    }

    /// A reason may quote its row. What the database could not hold as text is escaped.
    fn storable(&self, reason: &str) -> String {
        let fits = |character: char| character != '\0' && (self.is_utf8 || character.is_ascii());
        reason.chars().map(|it| if fits(it) { it.to_string() } else { it.escape_unicode().to_string() }).collect()
    }
}
