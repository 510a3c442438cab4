//! An outbox in its database: the service's table, and the two that the relay keeps beside it.
//!
//! | table | a row is |
//! |---|---|
//! | the outbox | a message to publish |
//! | `tidelog_aside` | one that was refused, with the reason, or one that waits behind it, in order of `position` |
//! | `tidelog_outboxes` | an outbox, and its id |
//!
//! A row's id can come again: after `TRUNCATE ... RESTART IDENTITY`, a restored backup or a failover, and some of those
//! leave no trace. So the column `tidelog_stamp` gives each row a random UUID as it is inserted. It is part of the
//! message id, and it goes wherever the row goes: a row that comes back with a backup is still the same message.
//!
//! `tidelog_aside` goes from empty to huge between two analyses, and on an empty table all plans cost the same. So each
//! query of it is written to fit just one of its two indexes.

mod clear;
mod columns;
mod inspect;
mod layout;
mod read;
mod schema;
mod upgrade;

pub(crate) use self::clear::Confirmed;
use self::columns::Columns;
pub(crate) use self::inspect::column_types;
pub use self::layout::{Layout, Name};
pub(crate) use self::read::{Fields, Read, Row};
pub use self::schema::{BodyType, init, init_sql};
pub(crate) use self::upgrade::has_trigger;

/// How the relay learns of new rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It asks for the lowest ids, whenever a trigger notifies it.
    Poll,
    /// It follows the write-ahead log, through a slot of logical replication.
    Cdc,
}

/// Which table a row is in, and so what its *handle* is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// The handle is the row's id.
    Outbox,
    /// The handle is its position.
    Aside,
}

/// An outbox that has been found fit for use. Its names are quoted, and ready to stand in SQL.
pub(crate) struct Outbox {
    pub(crate) oid: u32,
    /// A UUID. It is the stamp of the rows that have none of their own.
    pub(crate) id: String,
    pub(crate) table: String,
    pub(crate) id_column: String,
    pub(crate) aside: String,
    pub(crate) registry: String,
    /// The name of its replication slot, if it has one. Slots are shared by all of a server's databases.
    pub(crate) slot: String,
    /// The types that its columns had when it was opened, as [`column_types`] gives them.
    pub(crate) column_types: Vec<u32>,
    layout: Layout,
    /// Tables of version 1 have no columns for stamps.
    is_stamped: bool,
    is_utf8: bool,
    columns: Columns,
    aside_columns: Columns,
}

impl Outbox {
    /// The condition for this outbox's rows in the relay's two tables.
    pub(crate) fn is_ours(&self) -> String {
        format!("outbox = '{}'::regclass", self.oid)
    }

    /// The table, and its column of handles.
    fn table_of(&self, place: Place) -> (&str, &str) {
        match place {
            Place::Outbox => (&self.table, &self.id_column),
            Place::Aside => (&self.aside, "position"),
        }
    }

    fn columns_of(&self, place: Place) -> &Columns {
        match place {
            Place::Outbox => &self.columns,
            Place::Aside => &self.aside_columns,
        }
    }
}
