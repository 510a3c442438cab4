//! Protobuf, in its own mapping to JSON: with the fields' names as they are declared, and with those at their default.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::Message as _;
use prost_reflect::prost_types::FileDescriptorProto;
use prost_reflect::{DynamicMessage, FileDescriptor, MessageDescriptor, SerializeOptions};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};
use serde::{Serialize, Serializer};

use crate::client::Source;
use crate::{Result, reason, to_text};

const ROOT: &str = "schema-of-the-message.proto";

/// The compiler recurses for each level.
const DEPTH: i32 = 64;

/// Registries take these for granted, as they do `google/protobuf`, and so do not have them. Each is a file, its package,
/// and as much as it takes to decode.
#[rustfmt::skip]
const ASSUMED: [(&str, &str, &str); 8] = [
    ("confluent/meta.proto", "confluent", "import 'google/protobuf/descriptor.proto';
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }"),
    ("confluent/type/decimal.proto", "confluent.type", CONFLUENT_DECIMAL),
    ("confluent/types/decimal.proto", "confluent.type", CONFLUENT_DECIMAL),
    ("google/type/date.proto", "google.type", "message Date { int32 year = 1; int32 month = 2; int32 day = 3; }"),
    ("google/type/decimal.proto", "google.type", "message Decimal { string value = 1; }"),
    ("google/type/latlng.proto", "google.type", "message LatLng { double latitude = 1; double longitude = 2; }"),
    ("google/type/money.proto", "google.type", "message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }"),
    ("google/type/timeofday.proto", "google.type",
        "message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }"),
];
const CONFLUENT_DECIMAL: &str = "message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }";

pub(crate) struct Schema(FileDescriptor);

impl Schema {
    pub(crate) fn parse(source: &Source, references: &[(String, Source)]) -> Result<Self> {
        let named = references.iter().map(|(name, it)| (name.as_str(), it)).chain([(ROOT, source)]);
        let files = named.map(|(name, it)| Ok((name.to_owned(), file(name, &it.schema)?))).collect::<Result<_>>()?;
        let mut resolver = ChainFileResolver::new();
        resolver.add(GoogleFileResolver::new());
        resolver.add(Files(files));
        let mut compiler = protox::Compiler::with_file_resolver(resolver);
        let pool = compiler.open_file(ROOT).map_err(reason)?.descriptor_pool();
        Ok(Self(pool.get_file_by_name(ROOT).expect("it has just been compiled")))
    }

    pub(crate) fn decode(&self, mut payload: &[u8]) -> Result<String> {
        struct Json(DynamicMessage);

        impl Serialize for Json {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                let options = SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false);
                self.0.serialize_with_options(out, &options)
            }
        }

        let kind = self.take_kind(&mut payload).ok_or("it names no message of that schema")?;
        to_text(&Json(DynamicMessage::decode(kind, payload).map_err(reason)?))
    }

    /// A count, and then the index of the message at each level of nesting, all as zigzag varints. None stands for the first.
    fn take_kind(&self, payload: &mut &[u8]) -> Option<MessageDescriptor> {
        let mut next = || {
            let zigzag = prost::encoding::decode_varint(payload).ok().filter(|it| it % 2 == 0)?;
            usize::try_from(zigzag / 2).ok()
        };
        let levels = next()?;
        let outermost = self.0.messages().nth(if levels == 0 { 0 } else { next()? })?;
        (1..levels).try_fold(outermost, |outer, _| outer.child_messages().nth(next()?))
    }
}

/// A registry has a schema as source text, or as the base64 of its descriptor.
fn file(name: &str, text: &str) -> Result<FileDescriptorProto> {
    if let Ok(bytes) = STANDARD.decode(text) {
        let descriptor = FileDescriptorProto::decode(&*bytes).map_err(reason)?;
        return Ok(FileDescriptorProto { name: Some(name.to_owned()), ..descriptor });
    }
    let mut depths = text.bytes().scan(0, |depth, byte| {
        *depth = (*depth + i32::from(b"{<[".contains(&byte)) - i32::from(b"}>]".contains(&byte))).max(0);
        Some(*depth)
    });
    if depths.any(|depth| depth > DEPTH) {
        return Err(format!("it is nested more than {DEPTH} deep"));
    }
    Ok(File::from_source(name, text).map_err(reason)?.file_descriptor_proto().clone())
}

struct Files(BTreeMap<String, FileDescriptorProto>);

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        if let Some(file) = self.0.get(name) {
            return Ok(File::from_file_descriptor_proto(file.clone()));
        }
        let (_, package, text) =
            ASSUMED.iter().find(|it| it.0 == name).ok_or_else(|| protox::Error::file_not_found(name))?;
        File::from_source(name, &format!("syntax = 'proto3'; package {package}; {text}"))
    }
}
