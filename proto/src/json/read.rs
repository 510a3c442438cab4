//! Walks a JSON document one level at a time, without building a tree and without recursing into what it skips.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::units::{parse_duration, parse_size, quoted};
use crate::{Error, Result};

/// The error for a `kind` of name, such as a field, that is not among the `known` ones. It suggests the nearest.
pub fn unknown_name(kind: &str, name: &str, known: &[&str]) -> Error {
    let head: String = name.chars().take(64).flat_map(char::to_lowercase).collect();
    let nearest = known.iter().map(|known| (strsim::osa_distance(&head, known), known)).min();
    let advice = match nearest {
        Some((distance, nearest)) if distance <= nearest.len().div_ceil(3) => format!("did you mean `{nearest}`?"),
        Some(_) => format!("the known ones are {}", known.join(", ")),
        None => "this request takes none".to_owned(),
    };
    Error::invalid(format!("unknown {kind} {}; {advice}", quoted(name)))
}

/// The exact text of one well-formed JSON value.
#[derive(Clone, Copy)]
pub(super) struct Json<'a>(pub(super) &'a str);

impl<'a> Json<'a> {
    /// The value that `bytes` hold, or `None` if they are blank.
    pub(super) fn document(bytes: &'a [u8]) -> Result<Option<Self>> {
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            return Err(Error::invalid("the request is UTF-16 text; send JSON as UTF-8"));
        }
        let text = str::from_utf8(bytes).map_err(|error| {
            let position = error.valid_up_to();
            Error::invalid(format!("the request is not UTF-8 at byte {position}; send binary data as `body_base64`"))
        })?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        if text.trim_ascii().is_empty() {
            return Ok(None);
        }
        Ok(Some(Self(serde_json::from_str::<&RawValue>(text).map_err(malformed)?.get())))
    }

    pub(super) fn is_null(self) -> bool {
        self.0 == "null"
    }

    pub(super) fn is_string(self) -> bool {
        self.0.starts_with('"')
    }

    pub(super) fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub(super) fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    /// The error for a value that is not the `wanted` kind.
    pub(super) fn not(self, wanted: &str) -> Error {
        let found = match self.0.as_bytes().first() {
            Some(b'{') => "an object",
            Some(b'[') => "an array",
            Some(b'"') => "a string",
            _ if self.0.len() > 32 => "a very long number",
            _ => self.0,
        };
        Error::invalid(format!("expected {wanted}, not {found}"))
    }

    /// A string's contents, which are borrowed unless they have escapes.
    pub(super) fn text(self) -> Result<Cow<'a, str>> {
        match self.0.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(plain) if !plain.contains('\\') => Ok(plain.into()),
            Some(_) => serde_json::from_str(self.0)
                .map(Cow::Owned)
                .map_err(|_| Error::invalid("the string has a \\u escape that is half of a surrogate pair")),
            None => Err(self.not("a string")),
        }
    }

    pub(super) fn count<T: TryFrom<u64>>(self) -> Result<T> {
        let number = self.0.parse::<u64>().map_err(|_| self.not("a whole number, 0 or more"))?;
        T::try_from(number).map_err(|_| Error::invalid(format!("{number} is too high")))
    }

    pub(super) fn flag(self) -> Result<bool> {
        self.0.parse().map_err(|_| self.not("true or false"))
    }

    pub(super) fn duration(self) -> Result<Duration> {
        if self.is_string() { parse_duration(&self.text()?) } else { Err(self.not("a duration such as \"30s\"")) }
    }

    pub(super) fn size(self) -> Result<u64> {
        if self.is_string() { parse_size(&self.text()?) } else { self.count() }
    }

    /// How many arrays and objects enclose the innermost value.
    pub(super) fn depth(self) -> usize {
        let (mut depth, mut deepest, mut in_string) = (0, 0, false);
        let mut bytes = self.0.bytes();
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => in_string = !in_string,
                b'\\' => drop(bytes.next()),
                b'[' | b'{' if !in_string => {
                    depth += 1;
                    deepest = deepest.max(depth);
                }
                b']' | b'}' if !in_string => depth -= 1,
                _ => {}
            }
        }
        deepest
    }

    /// Visits the elements of an array, or else the value itself.
    pub(super) fn one_or_many(self, mut visit: impl FnMut(Self) -> Result<()>) -> Result<()> {
        if self.is_array() { self.walk(|_, element| visit(element)) } else { visit(self) }
    }

    /// Visits the names and values of an object.
    pub(super) fn entries(self, visit: impl FnMut(&str, Self) -> Result<()>) -> Result<()> {
        if self.is_object() { self.walk(visit) } else { Err(self.not("an object")) }
    }

    /// The fields of an object that may have only these, in the order of `names`.
    pub(super) fn fields<const N: usize>(self, names: [&'static str; N]) -> Result<[Field<'a>; N]> {
        let mut fields = names.map(|name| Field { name, value: None });
        self.entries(|name, value| match fields.iter_mut().find(|field| field.name == name) {
            Some(Field { value: Some(_), .. }) => Err(Error::invalid(format!("the field `{name}` appears twice"))),
            Some(field) => {
                field.value = Some(value);
                Ok(())
            }
            None => Err(unknown_name("field", name, &names)),
        })?;
        Ok(fields)
    }

    fn walk(self, visit: impl FnMut(&str, Self) -> Result<()>) -> Result<()> {
        let mut walk = Walk { visit, refusal: None };
        let walked = serde_json::Deserializer::from_str(self.0).deserialize_any(&mut walk);
        walked.map_err(|error| walk.refusal.unwrap_or_else(|| malformed(error)))
    }
}

/// A field that an object may have.
#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    pub(super) name: &'static str,
    pub(super) value: Option<Json<'a>>,
}

impl<'a> Field<'a> {
    /// The field's value, unless it is absent or null. An error names the field.
    pub(super) fn read<T>(self, read: impl FnOnce(Json<'a>) -> Result<T>) -> Result<Option<T>> {
        let value = self.value.filter(|value| !value.is_null());
        value.map(read).transpose().map_err(|error| error.within(format_args!("`{}`", self.name)))
    }
}

/// Carries our own error past serde, whose errors are only text.
struct Walk<F> {
    visit: F,
    refusal: Option<Error>,
}

impl<F> Walk<F> {
    fn refuse<E: de::Error>(&mut self, error: Error) -> E {
        self.refusal = Some(error);
        E::custom("refused")
    }
}

impl<'a, F: FnMut(&str, Json<'a>) -> Result<()>> Visitor<'a> for &mut Walk<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut elements: A) -> Result<(), A::Error> {
        while let Some(element) = elements.next_element::<&RawValue>()? {
            (self.visit)("", Json(element.get())).map_err(|error| self.refuse(error))?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some((name, value)) = entries.next_entry::<&RawValue, &RawValue>()? {
            let visited = Json(name.get()).text().and_then(|name| (self.visit)(&name, Json(value.get())));
            visited.map_err(|error| self.refuse(error))?;
        }
        Ok(())
    }
}

fn malformed(error: serde_json::Error) -> Error {
    Error::invalid(format!("the request is not valid JSON: {error}"))
}
