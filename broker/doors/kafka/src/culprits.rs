//! Names the messages for whose sake a batch is refused (KIP-467), so that an application can send the others again.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::BatchIndexAndErrorMessage;
use tidelog_env::Env;
use tidelog_proto::batch::Batch;
use tidelog_proto::{Message, TopicSettings, limits};

use super::memory::Pool;
use super::{Door, text};

/// An answer names no more than this many.
const CULPRITS: usize = 10_000;

/// A batch for a topic that has rules for single messages.
pub(super) struct Suspect {
    batch: Batch,
    settings: TopicSettings,
    env: Env,
    memory: Pool,
}

impl Suspect {
    pub(super) fn of(door: &Door, batch: &Batch, settings: TopicSettings) -> Option<Box<Self>> {
        let has_rules =
            settings.compact || !settings.max_timestamp_age.is_zero() || !settings.max_timestamp_lead.is_zero();
        has_rules.then(|| {
            Box::new(Self {
                batch: batch.clone(),
                settings,
                env: door.engine.env.clone(),
                memory: door.pools.lookups.clone(),
            })
        })
    }

    pub(super) async fn culprits(self: Box<Self>, error: ResponseError) -> Vec<BatchIndexAndErrorMessage> {
        if ![ResponseError::InvalidRecord, ResponseError::InvalidTimestamp].contains(&error) {
            return Vec::new();
        }
        let Self { batch, settings, env, memory } = *self;
        let (_memory, now) = (memory.take(limits::REQUEST_BYTES).await, env.clock.now().into());
        let fault = move |message: Message| match message.key {
            None if settings.compact => Some("the topic is compacted, so it needs a key".to_owned()),
            _ => Some(settings.check_timestamp(message.timestamp?, now).err()?.message),
        };
        let search = move || {
            let messages = batch.records().into_iter().flatten().flatten();
            let culprits = messages.filter_map(|(index, message)| {
                let culprit = BatchIndexAndErrorMessage::default().with_batch_index(index as i32);
                Some(culprit.with_batch_index_error_message(Some(text(fault(message)?))))
            });
            culprits.take(CULPRITS).collect()
        };
        env.compute(search).await
    }
}
