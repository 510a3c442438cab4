//! Keeps what a registry has said. An id never changes its schema, so only failures are asked about again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tidelog_env::Env;
use tidelog_proto::Message;
use tokio::time::Instant;

use crate::client::{Address, Client, Failure, Login};
use crate::frame::{self, BODY_HEADER, KEY_HEADER, SchemaId};
use crate::{Framed, Prepared, Result, Schema};

const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);

/// Past this all is forgotten. An entry counts with the text of its schemas, and with [`ENTRY_BYTES`].
const KEPT_BYTES: usize = 16 << 20;
const ENTRY_BYTES: usize = 4 << 10;

/// A schema registry, and the schemas that have been fetched from it.
pub struct Registry {
    env: Env,
    client: Client,
    known: Mutex<Known>,
    /// One schema is fetched at a time, so that those who want the same one wait for it.
    fetching: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Known {
    schemas: BTreeMap<SchemaId, Result<Arc<Schema>, Setback>>,
    size_bytes: usize,
    outage: Option<Setback>,
}

struct Setback {
    why: String,
    until: Instant,
}

impl Registry {
    /// It calls nobody yet.
    pub fn new(env: Env, address: Address, login: Option<Login>) -> Result<Self> {
        Ok(Self { env, client: Client::new(address, login)?, known: Mutex::default(), fetching: Default::default() })
    }

    /// Finds the schemas that a message names.
    pub async fn prepare(&self, message: &Message) -> Prepared {
        let (key, body) = (message.key.as_ref(), message.body.as_ref());
        Prepared { key: self.part(message, key, KEY_HEADER).await, body: self.part(message, body, BODY_HEADER).await }
    }

    async fn part(&self, message: &Message, content: Option<&Bytes>, header: &str) -> Option<Result<Framed>> {
        Some(match frame::open(content?, &message.headers, header)? {
            Ok((id, payload)) => self.schema(id).await.map(|schema| Framed { id, schema, payload }),
            Err(why) => Err(why),
        })
    }

    async fn schema(&self, id: SchemaId) -> Result<Arc<Schema>> {
        if let Some(known) = self.known.lock().get(id) {
            return known;
        }
        let _turn = self.fetching.lock().await;
        if let Some(known) = self.known.lock().get(id) {
            return known;
        }
        let (parsed, size_bytes) = match self.client.sources(id).await {
            Ok((source, references)) => {
                let size_bytes = references.iter().map(|(_, it)| it).chain([&source]).map(|it| it.schema.len()).sum();
                (self.env.compute(move || Schema::parse(&source, &references)).await, size_bytes)
            }
            Err(Failure::OfSchema(why)) => (Err(why), 0),
            Err(Failure::OfRegistry(why)) => {
                self.known.lock().outage = Some(Setback::new(&why));
                return Err(why);
            }
        };
        let parsed = parsed.map(Arc::new).map_err(|why| format!("schema {id} cannot be used: {why}"));
        self.known.lock().insert(id, &parsed, size_bytes);
        parsed
    }
}

impl Known {
    fn get(&self, id: SchemaId) -> Option<Result<Arc<Schema>>> {
        let own = match self.schemas.get(&id) {
            Some(Ok(schema)) => return Some(Ok(schema.clone())),
            other => other.and_then(|it| it.as_ref().err()),
        };
        own.into_iter().chain(&self.outage).find(|it| Instant::now() < it.until).map(|it| Err(it.why.clone()))
    }

    fn insert(&mut self, id: SchemaId, parsed: &Result<Arc<Schema>>, size_bytes: usize) {
        if self.size_bytes > KEPT_BYTES {
            *self = Self::default();
        }
        self.size_bytes += size_bytes + ENTRY_BYTES;
        self.schemas.insert(id, parsed.clone().map_err(|why| Setback::new(&why)));
    }
}

impl Setback {
    fn new(why: &str) -> Self {
        Self { why: why.to_owned(), until: Instant::now() + ASK_AGAIN_AFTER }
    }
}
