//! The way from the fuzz targets to this crate's parsers.

use tidelog_proto::Message;

use crate::postgres::{passfile, pgoutput};
use crate::{Database, Name};

/// The table of the seeds.
const OID: u32 = 7;

/// The replication stream, a row's headers, connection strings, the password file and names in SQL.
pub fn postgres(bytes: &[u8]) {
    drop(pgoutput::decode(bytes, OID));
    drop(crate::message::add_headers(&mut Message::default(), bytes));
    if let Ok(text) = str::from_utf8(bytes) {
        drop(Database::parse(text, &|name| (name == "USER").then(|| "ann".to_owned())));
        drop((passfile::find(text, ["h", "5432", "shop", "ann"]), text.parse::<Name>()));
    }
}
