//! An outbox in its database: the service's table, and the two that the relay keeps beside it.
//!
//! | table | a row is |
//! |---|---|
//! | the outbox | a message to publish |
//! | `tidelog_aside` | one that was refused, with the reason, or one that waits behind it, in order of `position` |
//! | `tidelog_outboxes` | an outbox, and the id that all its message ids start with |
//!
//! `tidelog_aside` goes from empty to huge between two analyses, and on an empty table all plans cost the same. So each
//! query of it is written to fit just one of its two indexes.

mod inspect;
mod layout;
mod rows;
mod schema;

pub use self::layout::{Layout, Name};
use self::rows::Columns;
pub(crate) use self::rows::{Fields, Place, Row};
pub use self::schema::{BodyType, init, init_sql};

/// How the relay learns of new rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It asks for the lowest ids, whenever a trigger notifies it.
    Poll,
    /// It follows the write-ahead log, through a slot of logical replication.
    Cdc,
}

/// An outbox that has been found fit for use. Its names are quoted, and ready to stand in SQL.
pub(crate) struct Outbox {
    pub(crate) oid: u32,
    /// The UUID that its message ids start with.
    pub(crate) id: String,
    pub(crate) table: String,
    pub(crate) id_column: String,
    pub(crate) aside: String,
    pub(crate) registry: String,
    /// The name of its replication slot, if it has one. Slots are shared by all of a server's databases.
    pub(crate) slot: String,
    columns: Columns,
    aside_columns: Columns,
}

impl Outbox {
    /// The condition for this outbox's rows in the relay's two tables.
    pub(crate) fn is_ours(&self) -> String {
        format!("outbox = '{}'::regclass", self.oid)
    }
}
