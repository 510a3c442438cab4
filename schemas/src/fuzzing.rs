//! The way in for the fuzz target.

use std::sync::Arc;

use crate::client::Source;
use crate::{Framed, Schema, frame};

/// The first line is a schema of any format, and the rest a body.
pub fn decode(bytes: &[u8]) {
    let mut parts = bytes.splitn(2, |byte| *byte == b'\n');
    let [text, body] = [(); 2].map(|()| parts.next().unwrap_or_default());
    for kind in ["AVRO", "PROTOBUF", "JSON"] {
        let schema = String::from_utf8_lossy(text).into_owned();
        let source = Source { schema, schema_type: Some(kind.to_owned()), references: None };
        if let (Ok(schema), Some(Ok((id, payload)))) =
            (Schema::parse(&source, &[]), frame::open(&body.to_vec().into(), &[], ""))
        {
            drop(Framed { id, schema: Arc::new(schema), payload }.decode());
        }
    }
}
