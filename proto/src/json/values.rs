//! The kinds of value that can be written in more than one way.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Deserializer};
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use super::deserializer::read_with;
use super::read::Json;
use crate::{Error, Offset, Result, subscription};

/// Declares a type that holds what a function reads, and the forms in which OpenAPI says that it may be written.
macro_rules! values {
    ($($(#[$doc:meta])* $name:ident($value:ty) = $read:expr; $forms:tt)*) => {$(
        pub(super) struct $name(pub(super) $value);

        impl<'a> Deserialize<'a> for $name {
            fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
                read_with(deserializer, $read).map(Self)
            }
        }

        impl ToSchema for $name {}

        impl PartialSchema for $name {
            fn schema() -> RefOr<Schema> {
                $(#[$doc])*
                #[derive(ToSchema)]
                #[serde(untagged)]
                #[expect(dead_code, reason = "it only describes")]
                enum Forms $forms

                Forms::schema()
            }
        }
    )*};
}

values! {
    /// Such as `500ms`, `30s` or `7d`.
    Duration(std::time::Duration) = Json::duration; { Text(String) }
    /// A number of bytes, or a size such as `64MiB`.
    Size(u64) = Json::size; { Bytes(u64), Text(String) }
    /// An offset, `earliest`, `latest` or a time.
    Position(crate::Position) = position; { Offset(u64), Text(String) }
    /// A position for all partitions, or offsets by partition.
    Positions((Option<crate::Position>, BTreeMap<u32, u64>)) = positions; {
        All(Position), Each(BTreeMap<String, u64>)
    }
    Condition(subscription::Condition) = condition; {
        Equals(String),
        EqualsAny(Vec<String>),
        Terms { equals: Option<Vec<String>>, prefix: Option<Vec<String>>, not: Option<bool> },
    }
}

/// One of a few names.
pub(super) struct Choice<T>(pub(super) T);

impl<'a, T: FromStr<Err = Error>> Deserialize<'a> for Choice<T> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        read_with(deserializer, |value| value.text()?.parse()).map(Self)
    }
}

fn position(value: Json<'_>) -> Result<crate::Position> {
    if value.is_string() { value.text()?.parse() } else { Ok(crate::Position::Offset(Offset(value.count()?))) }
}

fn positions(value: Json<'_>) -> Result<(Option<crate::Position>, BTreeMap<u32, u64>)> {
    if !value.is_object() {
        return Ok((Some(position(value)?), BTreeMap::new()));
    }
    let numbered = |(partition, offset): (String, u64)| {
        Json(&partition).count().map(|partition| (partition, offset)).map_err(|error| error.within("a partition"))
    };
    Ok((None, BTreeMap::deserialize(value)?.into_iter().map(numbered).collect::<Result<_>>()?))
}

fn condition(value: Json<'_>) -> Result<subscription::Condition> {
    #[derive(Default, Deserialize)]
    struct Terms {
        equals: Option<Vec<String>>,
        prefix: Option<Vec<String>>,
        not: Option<bool>,
    }

    let Terms { equals, prefix, not } = match value.is_object() {
        true => Terms::deserialize(value)?,
        false => Terms { equals: Some(Vec::deserialize(value)?), ..Terms::default() },
    };
    // No value would be "any value" once it is stored.
    if [&equals, &prefix].into_iter().flatten().any(Vec::is_empty) {
        return Err(Error::invalid("name at least one value"));
    }
    let (equals, prefixes) = (equals.unwrap_or_default(), prefix.unwrap_or_default());
    Ok(subscription::Condition { equals, prefixes, negate: not == Some(true) })
}
