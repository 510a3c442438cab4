//! Redrive policies. One is a subscription's `max_attempts` and `dead_letter_topic`, and the record keeps only the ARN as
//! it was written.

use serde::Deserialize;
use serde_json::json;
use tidelog_broker_engine::services::sqs::Queue;
use tidelog_proto::subscription::{OnExhausted, SubscriptionChange};

use super::{Edit, REDRIVE_ALLOW_POLICY, REDRIVE_POLICY, recorded};
use crate::Call;
use crate::addresses::name_in_arn;
use crate::fault::{Fault, Faulty};
use crate::protocol::{List, Number};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Policy {
    dead_letter_target_arn: String,
    max_receive_count: Number,
}

/// Which queues may have this one for their dead letters.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct AllowPolicy {
    redrive_permission: Permission,
    #[serde(default)]
    source_queue_arns: List<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
enum Permission {
    AllowAll,
    DenyAll,
    ByQueue,
}

impl AllowPolicy {
    fn allows(&self, source: &str) -> bool {
        self.redrive_permission == Permission::AllowAll
            || self.source_queue_arns.0.iter().any(|arn| name_in_arn(arn) == Some(source))
    }
}

pub(super) fn check_allow_policy(text: &str) -> Faulty<()> {
    let wrong = |reason: &dyn std::fmt::Display| Fault::invalid_value(REDRIVE_ALLOW_POLICY, text, reason);
    let policy: AllowPolicy = serde_json::from_str(text).map_err(|error| wrong(&error))?;
    match (policy.redrive_permission, policy.source_queue_arns.0.len()) {
        (Permission::ByQueue, 1..=10) | (Permission::AllowAll | Permission::DenyAll, 0) => Ok(()),
        _ => Err(wrong(&"byQueue takes 1 to 10 sourceQueueArns, and the others take none")),
    }
}

/// Returns what the record is to keep.
pub(super) fn set_policy(edit: &Edit<'_>, text: &str, change: &mut SubscriptionChange) -> Faulty<String> {
    if text.is_empty() {
        (change.max_attempts, change.on_exhausted) = (Some(0), Some(OnExhausted::Drop));
        return Ok(String::new());
    }
    let wrong = |reason: &str| Fault::invalid_value(REDRIVE_POLICY, text, reason);
    let policy =
        serde_json::from_str(text).map_err(|_| wrong("It must have a deadLetterTargetArn and a maxReceiveCount"));
    let Policy { dead_letter_target_arn: arn, max_receive_count } = policy?;
    let catalog = edit.call.services.catalogs.current();
    let dead = name_in_arn(&arn).and_then(|name| Queue::named(&catalog, name));
    let dead =
        dead.filter(|it| it.is_seen_by(&edit.call.caller)).ok_or_else(|| wrong("Dead letter target does not exist"))?;
    if dead.is_fifo() != edit.is_fifo {
        return Err(wrong("Dead-letter queue must be same type of queue as the source"));
    }
    if serde_json::from_str(recorded(&dead, REDRIVE_ALLOW_POLICY)).is_ok_and(|it: AllowPolicy| !it.allows(edit.name)) {
        return Err(wrong("The dead-letter queue's RedriveAllowPolicy does not allow this queue"));
    }
    change.max_attempts = Some(max_receive_count.within("maxReceiveCount", 1..=1_000)?);
    (change.on_exhausted, change.dead_letter_topic) = (Some(OnExhausted::DeadLetter), Some(dead.topic.name.clone()));
    Ok(arn)
}

/// `None` if attempts have no limit, or dead letters go nowhere that SQS could name.
pub(super) fn shown_policy(call: &Call<'_>, queue: &Queue) -> Option<String> {
    let (settings, catalog) = (&queue.subscription.settings, call.services.catalogs.current());
    if settings.max_attempts == 0 || settings.on_exhausted != OnExhausted::DeadLetter {
        return None;
    }
    let (topic, written) = (&settings.dead_letter_topic, recorded(queue, REDRIVE_POLICY));
    let still_holds = |name| name == topic || Queue::named(&catalog, name).is_some_and(|dead| queue.gives_up_to(&dead));
    let arn = match name_in_arn(written).is_some_and(still_holds) {
        true => written.to_owned(),
        false => {
            let reader = catalog.subscriptions_of(catalog.topic_named(topic)?.id).next()?;
            call.addresses.arn(&Queue::of(&catalog, reader)?.name)
        }
    };
    Some(json!({ "deadLetterTargetArn": arn, "maxReceiveCount": settings.max_attempts }).to_string())
}
