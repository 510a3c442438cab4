//! The way from the fuzz targets to this crate's parsers.

/// Each kind of a bookie's files, and a tiered segment's object.
pub fn stored(bytes: &[u8]) {
    crate::store::fuzzing::read_as_every_file(bytes);
    crate::tiering::fuzzing::read_as_object(bytes);
}
