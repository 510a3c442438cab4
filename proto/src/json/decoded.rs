//! What a schema registry has made of a message.

use serde::Serialize;
use utoipa::ToSchema;

/// A key or a body that names no schema is left out.
#[derive(Clone, Debug, Default, Serialize, ToSchema)]
#[expect(missing_docs, reason = "named as a message's are")]
pub struct Decoded {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<DecodedPart>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body: Option<DecodedPart>,
}

/// A key or a body.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(untagged)]
pub enum DecodedPart {
    /// It has been decoded.
    Json {
        /// `avro`, `protobuf` or `json`.
        format: &'static str,
        /// A number or a GUID.
        schema_id: String,
        /// JSON.
        text: String,
    },
    /// It has not.
    Failure {
        /// Why.
        error: String,
    },
}

impl Decoded {
    /// What its texts take.
    pub fn size_bytes(&self) -> usize {
        self.key.iter().chain(&self.body).map(|part| part.text().unwrap_or_else(|error| error).len()).sum()
    }

    /// Why its body, or else its key, has not been decoded.
    pub fn failure(&self) -> Option<&str> {
        self.body.iter().chain(&self.key).find_map(|part| part.text().err())
    }

    /// A `message`'s JSON, with this under `decoded` unless it has nothing.
    pub fn beside<'a>(&'a self, message: impl Serialize + 'a) -> impl Serialize + 'a {
        #[derive(Serialize)]
        struct Both<'a, M> {
            #[serde(flatten)]
            message: M,
            #[serde(skip_serializing_if = "Option::is_none")]
            decoded: Option<&'a Decoded>,
        }
        Both { message, decoded: Some(self).filter(|it| it.key.is_some() || it.body.is_some()) }
    }
}

impl DecodedPart {
    /// The JSON, or why there is none.
    pub fn text(&self) -> Result<&str, &str> {
        match self {
            Self::Json { text, .. } => Ok(text),
            Self::Failure { error } => Err(error),
        }
    }
}
