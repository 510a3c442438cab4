//! Starting, listing and cancelling the tasks that move messages out of a dead-letter queue.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tidelog_broker_engine::services::sqs::Queue;
use tidelog_metadata::{MoveState, MoveTask};
use uuid::Uuid;

use crate::Call;
use crate::addresses::name_in_arn;
use crate::fault::{Code, Fault, Faulty, required};
use crate::protocol::{Number, object, parameters};

parameters! {
    Start { source_arn: Option<String>, destination_arn: Option<String>, max_number_of_messages_per_second: Option<Number> }
    Listing { source_arn: Option<String>, max_results: Option<Number> }
    Cancel { task_handle: Option<String> }
}

/// Sent as JSON in Base64.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Handle {
    task_id: String,
    source_arn: String,
}

impl Handle {
    fn of(source_arn: &str, id: u64) -> Self {
        Self { task_id: Uuid::from_u64_pair(id, !id).to_string(), source_arn: source_arn.to_owned() }
    }

    pub(crate) fn read(text: &str) -> Option<Self> {
        serde_json::from_slice(&STANDARD.decode(text).ok()?).ok()
    }

    fn write(&self) -> Value {
        STANDARD.encode(serde_json::to_vec(self).expect("it has only texts")).into()
    }
}

async fn find(call: &Call<'_>, parameter: &str, arn: &str) -> Faulty<Queue> {
    let name = name_in_arn(arn).ok_or_else(|| Fault::invalid_value(parameter, arn, "It is not the ARN of a queue"))?;
    call.latest_queue(Some(name)).await.map_err(|fault| match fault.code {
        Code::QueueDoesNotExist => Code::ResourceNotFoundException
            .saying(format!("The resource that you specified for the {parameter} parameter doesn't exist.")),
        _ => fault,
    })
}

pub(crate) async fn start(call: &Call<'_>, start: Start) -> Faulty<Value> {
    let source_arn = required("SourceArn", start.source_arn)?;
    let rate = start.max_number_of_messages_per_second.map(|it| it.within("MaxNumberOfMessagesPerSecond", 1..=500));
    let (rate, dead) = (rate.transpose()?.unwrap_or(0), find(call, "SourceArn", &source_arn).await?);
    let target = match start.destination_arn.filter(|arn| !arn.is_empty()) {
        Some(arn) => Some(find(call, "DestinationArn", &arn).await?),
        None => None,
    };
    if target.as_ref().is_some_and(|it| it.is_fifo() != dead.is_fifo() || it.subscription.key == dead.subscription.key)
    {
        return Err(Fault::invalid("The destination must be another queue of the same type as the source."));
    }
    let id = call.services.sqs.start_move(&call.caller, &dead, target.as_ref(), rate).await?;
    Ok(object([("TaskHandle", Handle::of(&source_arn, id).write())]))
}

pub(crate) async fn list(call: &Call<'_>, Listing { source_arn, max_results }: Listing) -> Faulty<Value> {
    let (source_arn, most) = (required("SourceArn", source_arn)?, max_results.unwrap_or(Number(1)));
    let (most, dead) = (most.within("MaxResults", 1..=10)?, find(call, "SourceArn", &source_arn).await?);
    let shown = |task: &MoveTask| {
        let (status, failure) = match task.state {
            MoveState::Running => ("RUNNING", None),
            MoveState::Completed => ("COMPLETED", None),
            MoveState::Cancelled => ("CANCELLED", None),
            MoveState::TargetGone => ("FAILED", Some(Code::QueueDoesNotExist.query_name())),
            MoveState::OriginUnknown => ("FAILED", Some("CouldNotDetermineMessageSource")),
            MoveState::Refused | MoveState::Unspecified => {
                ("FAILED", Some(Code::InvalidParameterValueException.query_name()))
            }
        };
        object([
            ("TaskHandle", (task.state == MoveState::Running).then(|| Handle::of(&source_arn, task.id).write()).into()),
            ("Status", status.into()),
            ("FailureReason", failure.into()),
            ("SourceArn", source_arn.as_str().into()),
            ("DestinationArn", task.target.as_ref().map(|target| call.addresses.arn(&target.name)).into()),
            ("MaxNumberOfMessagesPerSecond", (task.per_second > 0).then_some(task.per_second).into()),
            ("ApproximateNumberOfMessagesMoved", task.moved.into()),
            ("ApproximateNumberOfMessagesToMove", task.to_move.into()),
            ("StartedTimestamp", task.started_at.0.into()),
        ])
    };
    Ok(object([("Results", dead.record.moves.iter().take(most as usize).map(shown).collect())]))
}

pub(crate) async fn cancel(call: &Call<'_>, Cancel { task_handle }: Cancel) -> Faulty<Value> {
    let handle = Handle::read(&required("TaskHandle", task_handle)?);
    let handle = handle.ok_or_else(|| Fault::invalid("Value for parameter TaskHandle is invalid."))?;
    let dead = find(call, "SourceArn", &handle.source_arn).await?;
    let task = dead.subscription.running_move().filter(|task| Handle::of("", task.id).task_id == handle.task_id);
    let task = task.ok_or_else(|| Code::ResourceNotFoundException.saying("Task does not exist."))?;
    call.services.sqs.cancel_move(&call.caller, &dead, task.id).await?;
    Ok(object([("ApproximateNumberOfMessagesMoved", task.moved.into())]))
}
