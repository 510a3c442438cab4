//! Reads which metadata node takes a member's place.

use super::read::Json;
use crate::{Error, Result};

/// The id and the address of the new node.
pub fn parse_replacement(body: &[u8]) -> Result<(u64, String)> {
    let incomplete = || Error::invalid(r#"name the new node, as in {"id": 4, "address": "HOST:PORT"}"#);
    let [id, address] = Json::document(body)?.ok_or_else(incomplete)?.fields(["id", "address"])?;
    let (id, address) = id.read(Json::count)?.zip(address.read(Json::text)?).ok_or_else(incomplete)?;
    Ok((id, address.into_owned()))
}
