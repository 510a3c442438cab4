//! Reads topic settings.

use super::read::Json;
use crate::{Result, SettingsChange};

/// The settings that a request body names. A blank body names none, and neither does a field that is `null`.
pub fn parse_settings(body: &[u8]) -> Result<SettingsChange> {
    let Some(document) = Json::document(body)? else { return Ok(SettingsChange::default()) };
    let [
        partitions,
        replicas,
        retention,
        retention_bytes,
        compact,
        segment_bytes,
        segment_age,
        tombstone_grace,
        drop_settled,
    ] = document.fields([
        "partitions",
        "replicas",
        "retention",
        "retention_bytes",
        "compact",
        "segment_bytes",
        "segment_age",
        "tombstone_grace",
        "drop_settled",
    ])?;
    Ok(SettingsChange {
        partitions: partitions.read(Json::count)?,
        replicas: replicas.read(Json::count)?,
        retention: retention.read(Json::duration)?,
        retention_bytes: retention_bytes.read(Json::size)?,
        compact: compact.read(Json::flag)?,
        segment_bytes: segment_bytes.read(Json::size)?,
        segment_age: segment_age.read(Json::duration)?,
        tombstone_grace: tombstone_grace.read(Json::duration)?,
        drop_settled: drop_settled.read(Json::flag)?,
    })
}
