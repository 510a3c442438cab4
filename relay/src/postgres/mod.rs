//! Talking to PostgreSQL: where it is, a session for SQL, and a stream of logical replication.

mod conninfo;
mod database;
pub(crate) mod passfile;
pub(crate) mod pgoutput;
mod replication;
mod session;
mod tls;

pub use self::database::Database;
pub(crate) use self::replication::Replication;
pub(crate) use self::session::Session;

type Socket = Box<dyn tidelog_env::network::Connection>;

/// `name` as an identifier in SQL, whatever it holds.
pub(crate) fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// `text` as a string in SQL, whatever it holds and however `standard_conforming_strings` is set.
pub(crate) fn literal(text: &str) -> String {
    postgres_protocol::escape::escape_literal(text).trim_start().to_owned()
}
