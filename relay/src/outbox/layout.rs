//! What the user calls the outbox and its columns.

use std::str::FromStr;

use tidelog_proto::units::quoted;

use crate::postgres::identifier;

/// PostgreSQL cuts a longer name short, and it might then be another's.
const NAME_BYTES: usize = 63;

/// The name of a schema, table or column, exactly as it is: case counts, and a quote is a character like any other.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{}", quoted(_0))]
pub struct Name(pub(super) String);

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.len() > NAME_BYTES || text.contains('\0') {
            return Err(format!("a name in PostgreSQL has 1 to {NAME_BYTES} bytes, none of them zero"));
        }
        Ok(Self(text.to_owned()))
    }
}

impl Name {
    pub(super) fn sql(&self) -> String {
        identifier(&self.0)
    }
}

/// Where an outbox is, and which column holds what.
#[derive(Clone, Debug)]
pub struct Layout {
    /// Without one, the search path decides.
    pub schema: Option<Name>,
    /// The outbox.
    pub table: Name,
    /// A unique integer that rises.
    pub id: Name,
    /// The topic's name.
    pub topic: Name,
    /// The message's key, or NULL.
    pub key: Name,
    /// The message's body, or NULL for a tombstone.
    pub body: Name,
    /// A JSON object, or NULL. Without a name, it is the column `headers` if there is one.
    pub headers: Option<Name>,
}

impl Layout {
    pub(super) fn table_sql(&self) -> String {
        self.beside(&self.table.sql())
    }

    pub(super) fn aside_sql(&self) -> String {
        self.beside("tidelog_aside")
    }

    pub(super) fn registry_sql(&self) -> String {
        self.beside("tidelog_outboxes")
    }

    /// The name of something in the outbox's schema.
    pub(super) fn beside(&self, name: &str) -> String {
        self.schema.as_ref().map_or_else(|| name.to_owned(), |schema| format!("{}.{name}", schema.sql()))
    }

    pub(super) fn headers_or_default(&self) -> Name {
        self.headers.clone().unwrap_or_else(|| Name("headers".into()))
    }
}
