//! The kinds of parameter, as both protocols send them.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeInclusive;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use crate::fault::{Fault, Faulty};

/// More than any action takes. An empty element costs far more memory than its size on the wire.
const ELEMENTS: usize = 100;

/// Declares the parameters of actions. Each may be absent, so that its action can say so in AWS's way.
macro_rules! parameters {
    ($($(#[$doc:meta])* $name:ident { $($(#[$attribute:meta])* $field:ident: $kind:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Debug, Default, serde::Deserialize)]
        #[serde(rename_all = "PascalCase", default)]
        pub(crate) struct $name {
            $($(#[$attribute])* pub(crate) $field: $kind,)*
        }
    )*};
}

pub(crate) use parameters;

/// A whole number, which a form has as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Number(pub(crate) i64);

impl Number {
    pub(crate) fn within(self, parameter: &str, range: RangeInclusive<u32>) -> Faulty<u32> {
        u32::try_from(self.0).ok().filter(|number| range.contains(number)).ok_or_else(|| {
            let reason = match range.into_inner() {
                (0, most) => format!("Must be >= 0 and <= {most}, if provided"),
                (least, most) => format!("Must be between {least} and {most}, if provided"),
            };
            Fault::invalid_value(parameter, self.0, reason)
        })
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Reading::<Self>(PhantomData))
    }
}

/// Bytes, in Base64.
#[derive(Debug)]
pub(crate) struct Blob(pub(crate) Vec<u8>);

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let decoded = STANDARD.decode(String::deserialize(deserializer)?);
        decoded.map(Self).map_err(|_| Error::custom("a binary value is not Base64"))
    }
}

#[derive(Debug, Default)]
pub(crate) struct List<T>(pub(crate) Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Reading::<Self>(PhantomData))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Map<T>(pub(crate) BTreeMap<String, T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Map<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Reading::<Self>(PhantomData))
    }
}

struct Reading<T>(PhantomData<T>);

impl Visitor<'_> for Reading<Number> {
    type Value = Number;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number")
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Number, E> {
        Ok(Number(number))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Number, E> {
        Ok(Number(number.try_into().unwrap_or(i64::MAX)))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Number, E> {
        text.parse().map(Number).map_err(|_| E::invalid_value(serde::de::Unexpected::Str(text), &self))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Reading<List<T>> {
    type Value = List<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_unit<E: Error>(self) -> Result<List<T>, E> {
        Ok(List(Vec::new()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<List<T>, A::Error> {
        collect(|| elements.next_element()).map(List)
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Reading<Map<T>> {
    type Value = Map<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_unit<E: Error>(self) -> Result<Map<T>, E> {
        Ok(Map(BTreeMap::new()))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Map<T>, A::Error> {
        collect(|| entries.next_entry()).map(Map)
    }
}

fn collect<T, All: FromIterator<T>, E: Error>(mut next: impl FnMut() -> Result<Option<T>, E>) -> Result<All, E> {
    let too_many = || E::custom(format_args!("a list or a map has more than {ELEMENTS} elements"));
    let elements = std::iter::from_fn(|| next().transpose()).enumerate();
    elements.map(|(index, element)| if index < ELEMENTS { element } else { Err(too_many()) }).collect()
}
