//! Lets serde read a request through [`Json`], so that a refusal names the field and says what was expected.
//!
//! Unlike `serde_json`, it takes a single value for an array of one, and a field that is `null` for one that is absent.

use std::collections::BTreeSet;
use std::fmt::Display;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, Visitor};

use super::read::{Json, unknown_name};
use crate::{Error, Result};

const MISSING: &str = "is missing";

/// Reads a body. A blank one is an empty object.
pub(super) fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T> {
    T::deserialize(Json::document(body)?.unwrap_or(Json("{}")))
}

/// The same, with a `hint` for whoever leaves out a field that is needed.
pub(super) fn parse_needing<'a, T: Deserialize<'a>>(body: &'a [u8], hint: &str) -> Result<T> {
    parse(body).map_err(|error| match error.message.ends_with(MISSING) {
        true => Error::invalid(format!("{error}; {hint}")),
        false => error,
    })
}

/// Has `read` make what it will of a value's exact text.
pub(super) fn read_with<'a, D: Deserializer<'a>, T>(
    deserializer: D,
    read: impl FnOnce(Json<'a>) -> Result<T>,
) -> Result<T, D::Error> {
    let text = str::from_utf8(<&[u8]>::deserialize(deserializer)?).map_err(de::Error::custom)?;
    read(Json(text)).map_err(de::Error::custom)
}

impl de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self::invalid(message.to_string())
    }

    fn missing_field(field: &'static str) -> Self {
        Self::invalid(format!("`{field}` {MISSING}"))
    }
}

impl<'a> IntoDeserializer<'a, Error> for Json<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'a> Json<'a> {
    /// Gives an object's entries to `visitor`. If they are `fields`, it has no others.
    fn visit_object<V: Visitor<'a>>(self, fields: Option<&[&str]>, visitor: V) -> Result<V::Value> {
        let (mut names, mut entries) = (BTreeSet::new(), Vec::new());
        self.entries(|name, value| match fields {
            Some(fields) if !fields.contains(&name) => Err(unknown_name("field", name, fields)),
            _ if !names.insert(name.to_owned()) => {
                Err(Error::invalid(format!("{} appears twice", shown(name, fields))))
            }
            _ => {
                entries.extend((fields.is_none() || !value.is_null()).then(|| (name.to_owned(), value)));
                Ok(())
            }
        })?;
        let (mut rest, mut at) = (entries.iter(), None);
        let given = std::iter::from_fn(|| {
            at = rest.next();
            at.map(|(name, value)| (name.as_str(), *value))
        });
        let visited = visitor.visit_map(MapDeserializer::new(given));
        visited.map_err(|error| match at {
            Some((name, _)) => error.within(shown(name, fields)),
            None => error,
        })
    }
}

/// A name is the user's own text, unless it is one of the `fields`.
fn shown(name: &str, fields: Option<&[&str]>) -> String {
    if fields.is_some() { format!("`{name}`") } else { crate::units::quoted(name) }
}

impl<'a> Deserializer<'a> for Json<'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_string(self.text()?.into_owned())
    }

    fn deserialize_bool<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bool(self.flag()?)
    }

    fn deserialize_u32<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_u32(self.count()?)
    }

    fn deserialize_u64<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_u64(self.count()?)
    }

    fn deserialize_bytes<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_borrowed_bytes(self.0.as_bytes())
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        let mut elements = Vec::new();
        self.one_or_many(|element| {
            elements.push(element);
            Ok(())
        })?;
        visitor.visit_seq(SeqDeserializer::new(elements.into_iter()))
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.visit_object(None, visitor)
    }

    fn deserialize_struct<V: Visitor<'a>>(self, _: &str, fields: &[&str], visitor: V) -> Result<V::Value> {
        self.visit_object(Some(fields), visitor)
    }

    // No request has any of these but strings.
    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        i8 i16 i32 i64 i128 u8 u16 u128 f32 f64 char str string byte_buf unit unit_struct newtype_struct tuple tuple_struct
        enum identifier ignored_any
    }
}
