//! How a key or a body names its schema: a magic byte and an id, in front of it or in a header of the message.

use bytes::Bytes;
use tidelog_proto::Header;
use uuid::Uuid;

use crate::Result;

pub(crate) const KEY_HEADER: &str = "__key_schema_id";
pub(crate) const BODY_HEADER: &str = "__value_schema_id";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub(crate) enum SchemaId {
    Number(u32),
    Guid(Uuid),
}

/// The id and what follows it, or `None` if `content` names no schema. Protobuf's indexes follow the id also where that
/// is in a header.
pub(crate) fn open(content: &Bytes, headers: &[Header], name: &str) -> Option<Result<(SchemaId, Bytes)>> {
    let Some(named) = headers.iter().rfind(|header| header.name == name).and_then(|it| it.value.as_ref()) else {
        return split(content).map(Ok);
    };
    let joined = split(named).map(|(id, indexes)| (id, [&indexes[..], content].concat().into()));
    Some(joined.ok_or_else(|| format!("its header {name} is no schema's id")))
}

fn split(bytes: &Bytes) -> Option<(SchemaId, Bytes)> {
    let (id, rest) = match bytes.split_first()? {
        (0, rest) => rest.split_first_chunk().map(|(id, rest)| (SchemaId::Number(u32::from_be_bytes(*id)), rest))?,
        (1, rest) => rest.split_first_chunk().map(|(id, rest)| (SchemaId::Guid(Uuid::from_bytes(*id)), rest))?,
        _ => return None,
    };
    // No registry gives this id out, and a small number in eight bytes begins like it.
    (id != SchemaId::Number(0)).then(|| (id, bytes.slice_ref(rest)))
}
