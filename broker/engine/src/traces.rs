//! OpenTelemetry spans for the messages whose `traceparent` says that their trace is being recorded.
//!
//! Each span is a child of the one that the message names. The broker starts no trace, and changes no `traceparent`.
//! Where the spans go is the program's choice; by default, nowhere.

use opentelemetry::global::{self, BoxedSpan};
use opentelemetry::trace::{Span, SpanContext, SpanKind, Status, TraceContextExt, TraceFlags, TraceState, Tracer};
use opentelemetry::{Context, KeyValue};
use tidelog_proto::trace::{TRACEPARENT, TraceParent};
use tidelog_proto::wire::v1;
use tidelog_proto::{Published, Result};

/// The spans of one batch. They end when this is dropped.
pub(crate) struct Spans(Vec<BoxedSpan>);

impl Spans {
    pub(crate) fn of_publish(parents: &[TraceParent], place: (&str, u32), messages: u32) -> Self {
        let spans = parents.iter().map(|parent| {
            let mut span = start("publish", SpanKind::Server, *parent, place);
            span.set_attribute(KeyValue::new("messaging.batch.message_count", i64::from(messages)));
            span
        });
        Self(spans.collect())
    }

    /// Ends them with the outcome, and passes that on.
    pub(crate) fn end(self, outcome: Result<Published>) -> Result<Published> {
        for mut span in self.0 {
            match &outcome {
                Ok(at) => span.set_attribute(KeyValue::new("tidelog.first_offset", at.first_offset.0.cast_signed())),
                Err(error) => {
                    span.set_attribute(KeyValue::new("error.type", error.code.name()));
                    span.set_status(Status::error(error.message.clone()));
                }
            }
        }
        outcome
    }
}

/// Marks the moment at which a subscription gives a message to a worker.
pub(crate) fn note_delivery(topic: &str, subscription: &str, delivery: &v1::Delivery) -> Option<()> {
    let message = delivery.message.as_ref()?;
    let header = message.headers.iter().find(|header| header.name == TRACEPARENT)?;
    let parent = TraceParent::parse(header.value.as_deref()?).filter(|parent| parent.is_sampled)?;
    start("deliver", SpanKind::Producer, parent, (topic, message.partition)).set_attributes([
        KeyValue::new("messaging.destination.subscription.name", subscription.to_owned()),
        KeyValue::new("tidelog.offset", message.offset.cast_signed()),
        KeyValue::new("tidelog.attempt", i64::from(delivery.attempt)),
    ]);
    Some(())
}

fn start(operation: &'static str, kind: SpanKind, parent: TraceParent, (topic, partition): (&str, u32)) -> BoxedSpan {
    let parent = SpanContext::new(parent.trace.into(), parent.span.into(), TraceFlags::SAMPLED, true, TraceState::NONE);
    let tracer = global::tracer("tidelog");
    let span = tracer.span_builder(format!("{operation} {topic}")).with_kind(kind).with_attributes([
        KeyValue::new("messaging.system", "tidelog"),
        KeyValue::new("messaging.operation.name", operation),
        KeyValue::new("messaging.destination.name", topic.to_owned()),
        KeyValue::new("messaging.destination.partition.id", partition.to_string()),
    ]);
    span.start_with_context(&tracer, &Context::new().with_remote_span_context(parent))
}
