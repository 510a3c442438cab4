//! Turns messages that were written with a schema registry into JSON: Avro, Protobuf and JSON Schema.
//!
//! A key or a body names its schema in a `frame`. The [`Registry`] fetches that schema once, and the library of its
//! format does the rest. Nothing that fails here is an error of the caller's: it is the reason that a message shows.

mod avro;
mod client;
mod frame;
#[doc(hidden)]
pub mod fuzzing;
mod protobuf;
mod registry;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use serde_json::value::RawValue;
use tidelog_proto::json::{Decoded, DecodedPart};
use tidelog_proto::units::format_size;

use self::client::Source;
pub use self::client::{Address, Login};
use self::frame::SchemaId;
pub use self::registry::Registry;

/// Libraries build a tree of values, which takes many times the message's size.
const MESSAGE_BYTES: usize = 1 << 20;
const TEXT_BYTES: usize = 8 << 20;

/// An error is a reason for people.
type Result<T, E = String> = std::result::Result<T, E>;

/// A message whose schemas are at hand, so that the rest is only computation.
pub struct Prepared {
    key: Option<Result<Framed>>,
    body: Option<Result<Framed>>,
}

struct Framed {
    id: SchemaId,
    schema: Arc<Schema>,
    payload: Bytes,
}

enum Schema {
    Avro(Box<avro::Schema>),
    Protobuf(protobuf::Schema),
    /// Its messages are JSON already.
    Json,
}

impl Prepared {
    /// A part that names no schema is left out.
    pub fn decode(self) -> Decoded {
        let decode =
            |part: Result<Framed>| part.and_then(Framed::decode).unwrap_or_else(|error| DecodedPart::Failure { error });
        Decoded { key: self.key.map(decode), body: self.body.map(decode) }
    }
}

impl Framed {
    fn decode(self) -> Result<DecodedPart> {
        let Self { id, schema, payload } = self;
        if payload.len() > MESSAGE_BYTES {
            return Err(format!("it is larger than {}, the most that is decoded", format_size(MESSAGE_BYTES as u64)));
        }
        let (format, text) = match &*schema {
            Schema::Avro(schema) => ("avro", schema.decode(&payload)),
            Schema::Protobuf(schema) => ("protobuf", schema.decode(&payload)),
            Schema::Json => (
                "json",
                serde_json::from_slice::<&RawValue>(&payload)
                    .map(|it| it.get().replace(['\r', '\n'], ""))
                    .map_err(reason),
            ),
        };
        let text = text.map_err(|why| format!("it does not decode with schema {id}: {why}"))?;
        Ok(DecodedPart::Json { format, schema_id: id.to_string(), text })
    }
}

impl Schema {
    /// `references` have their names, and each comes after those that it uses.
    fn parse(source: &Source, references: &[(String, Source)]) -> Result<Self> {
        match source.kind() {
            "AVRO" => avro::Schema::parse(source, references).map(|it| Self::Avro(Box::new(it))),
            "PROTOBUF" => protobuf::Schema::parse(source, references).map(Self::Protobuf),
            "JSON" => Ok(Self::Json),
            other => Err(format!("its type {other:?} is not known")),
        }
    }
}

/// A few bytes can stand for any amount of text, as in an array of nulls or of records with long names.
fn to_text(value: &impl Serialize) -> Result<String> {
    struct Bounded(Vec<u8>);

    impl io::Write for Bounded {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            if self.0.len() + bytes.len() > TEXT_BYTES {
                return Err(io::Error::other(format!("as text it is larger than {}", format_size(TEXT_BYTES as u64))));
            }
            self.0.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let mut text = Bounded(Vec::new());
    serde_json::to_writer(&mut text, value).map_err(reason)?;
    String::from_utf8(text.0).map_err(reason)
}

fn reason(error: impl std::error::Error) -> String {
    error.to_string()
}
