//! Avro, as people want to read it: a union is its value, and a logical type is what it means.

use std::collections::BTreeMap;

use apache_avro::error::Details;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema::{NamesRef, NamespaceRef, ResolvedSchema};
use apache_avro::types::Value;
use apache_avro::{Schema as Type, util};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bigdecimal::BigDecimal;
use jiff::SignedDuration;
use jiff::civil::{Time, date};
use serde::ser::Error as _;
use serde::{Serialize, Serializer};

use crate::client::Source;
use crate::{Result, reason, to_text};

const VALUE_BYTES: usize = 64 << 20;

/// The library recurses for each record, union and name, and takes much stack for it.
const DEPTH: usize = 48;

/// Writing a number in decimal takes time by the square of its length.
const DECIMAL_BITS: u64 = 4_096;

pub(crate) struct Schema {
    root: Type,
    references: Vec<Type>,
}

impl Schema {
    pub(crate) fn parse(source: &Source, references: &[(String, Source)]) -> Result<Self> {
        // The library keeps its limits for the whole process, which has no other use for it.
        util::max_allocation_bytes(VALUE_BYTES);
        util::max_decode_recursion_depth(DEPTH);
        let texts = references.iter().map(|(_, it)| &it.schema);
        let (root, references) = Type::parse_str_with_list(&source.schema, texts).map_err(reason)?;
        Ok(Self { root, references })
    }

    pub(crate) fn decode(&self, mut payload: &[u8]) -> Result<String> {
        // Serializers write these without a length.
        if matches!(self.root, Type::Bytes) {
            return to_text(&STANDARD.encode(payload));
        }
        let resolve =
            || ResolvedSchema::new_with_schemata(self.references.iter().chain([&self.root]).collect()).map_err(reason);
        let reader = GenericDatumReader::builder(&self.root).resolved_writer_schemata(resolve()?).build();
        let value =
            reader.and_then(|reader| reader.read_value(&mut payload)).map_err(|error| match error.details() {
                Details::DecodeRecursionLimit { .. } => {
                    format!("its records, unions and names are nested more than {DEPTH} deep")
                }
                Details::MemoryAllocation { .. } => "it claims a length that would take too much memory".to_owned(),
                _ => reason(error),
            })?;
        if !payload.is_empty() {
            return Err(format!("{} bytes are left over", payload.len()));
        }
        to_text(&Typed { value: &value, kind: &self.root, namespace: None, names: resolve()?.get_names() })
    }
}

/// A value with its type, which alone has the scale of a decimal.
#[derive(Clone, Copy)]
struct Typed<'a> {
    value: &'a Value,
    kind: &'a Type,
    namespace: NamespaceRef<'a>,
    names: &'a NamesRef<'a>,
}

impl Serialize for Typed<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let inner = |value, kind| Typed { value, kind, ..*self };
        match (self.value, self.kind) {
            (value, Type::Ref { name }) => {
                let name = name.fully_qualified_name(self.namespace);
                let kind = self.names.get(&name).ok_or_else(|| S::Error::custom(format!("{name} is not defined")))?;
                Typed { value, kind, namespace: name.namespace(), names: self.names }.serialize(out)
            }
            (Value::Record(values), Type::Record(record)) => {
                let name = record.name.fully_qualified_name(self.namespace);
                let field = |value, kind| Typed { value, kind, namespace: name.namespace(), names: self.names };
                out.collect_map(
                    values.iter().zip(&record.fields).map(|((name, value), it)| (name, field(value, &it.schema))),
                )
            }
            (Value::Union(index, value), Type::Union(union)) => {
                inner(value, union.get_variant(*index as usize).map_err(S::Error::custom)?).serialize(out)
            }
            (Value::Array(values), Type::Array(array)) => {
                out.collect_seq(values.iter().map(|it| inner(it, &array.items)))
            }
            (Value::Map(values), Type::Map(map)) => {
                out.collect_map(BTreeMap::from_iter(values).into_iter().map(|(key, it)| (key, inner(it, &map.types))))
            }
            (Value::Decimal(digits), Type::Decimal(decimal)) => {
                write_decimal(&BigDecimal::new(digits.clone().into(), decimal.scale as i64), out)
            }
            (value, _) => write_plain(value, out),
        }
    }
}

/// A time that no calendar has stays a number.
fn write_plain<S: Serializer>(value: &Value, out: S) -> Result<S::Ok, S::Error> {
    let local = |count: i64, nanos: i128| {
        let since = SignedDuration::try_from_nanos_i128(i128::from(count) * nanos)?;
        date(1970, 1, 1).at(0, 0, 0, 0).checked_add(since).ok()
    };
    // The library's own instants end a day before the year 9999 does, which is a common stand-in for "never".
    let instant = |count, nanos| local(count, nanos).map(|it| format!("{it}Z"));
    let of_day = |micros| Time::midnight().checked_add(SignedDuration::from_micros(micros)).ok();
    let (count, text) = match *value {
        Value::Null => return out.serialize_unit(),
        Value::Boolean(it) => return out.serialize_bool(it),
        Value::Int(it) => return out.serialize_i32(it),
        Value::Long(it) => return out.serialize_i64(it),
        Value::Float(it) if it.is_finite() => return out.serialize_f32(it),
        Value::Double(it) if it.is_finite() => return out.serialize_f64(it),
        Value::Float(it) => return out.collect_str(&it),
        Value::Double(it) => return out.collect_str(&it),
        Value::String(ref it) | Value::Enum(_, ref it) => return out.serialize_str(it),
        Value::Bytes(ref it) | Value::Fixed(_, ref it) => return out.serialize_str(&STANDARD.encode(it)),
        Value::Uuid(it) => return out.collect_str(&it),
        Value::BigDecimal(ref it) => return write_decimal(it, out),
        Value::Duration(it) => {
            return out.collect_map([
                ("months", u32::from(it.months())),
                ("days", it.days().into()),
                ("millis", it.millis().into()),
            ]);
        }
        Value::Date(days) => (days.into(), local(days.into(), 86_400_000_000_000).map(|it| it.date().to_string())),
        Value::TimeMillis(it) => (it.into(), of_day(i64::from(it) * 1_000).map(|it| it.to_string())),
        Value::TimeMicros(it) => (it, of_day(it).map(|it| it.to_string())),
        Value::TimestampMillis(it) => (it, instant(it, 1_000_000)),
        Value::TimestampMicros(it) => (it, instant(it, 1_000)),
        Value::TimestampNanos(it) => (it, instant(it, 1)),
        Value::LocalTimestampMillis(it) => (it, local(it, 1_000_000).map(|it| it.to_string())),
        Value::LocalTimestampMicros(it) => (it, local(it, 1_000).map(|it| it.to_string())),
        Value::LocalTimestampNanos(it) => (it, local(it, 1).map(|it| it.to_string())),
        Value::Record(_) | Value::Union(..) | Value::Array(_) | Value::Map(_) | Value::Decimal(_) => {
            return Err(S::Error::custom("a value is not of its type"));
        }
    };
    match text {
        Some(text) => out.serialize_str(&text),
        None => out.serialize_i64(count),
    }
}

/// As a string, so that no reader of the JSON rounds it.
fn write_decimal<S: Serializer>(number: &BigDecimal, out: S) -> Result<S::Ok, S::Error> {
    let (digits, scale) = number.as_bigint_and_scale();
    if digits.bits().max(scale.unsigned_abs()) > DECIMAL_BITS {
        return Err(S::Error::custom("a decimal has too many digits"));
    }
    out.serialize_str(&number.to_plain_string())
}
