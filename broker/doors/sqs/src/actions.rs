//! SQS's actions, and who performs each.

use futures::FutureExt;
use serde_json::Value;

use crate::fault::{Fault, Faulty};
use crate::protocol::Parameters;
use crate::{Call, attributes, moves, permissions, queues, receiving, sending, settling, tags};

macro_rules! actions {
    ($($name:ident => $perform:path,)*) => {
        /// The names of all actions.
        pub const NAMES: &[&str] = &[$(stringify!($name)),*];

        /// The result is null if the action has none.
        pub(crate) async fn perform(call: &Call<'_>, action: &str, parameters: Parameters<'_>) -> Faulty<Value> {
            match action {
                $(stringify!($name) => $perform(call, parameters.read()?).boxed().await,)*
                _ => Err(Fault::invalid_action(action)),
            }
        }
    };
}

actions! {
    SendMessage => sending::send,
    SendMessageBatch => sending::send_batch,
    ReceiveMessage => receiving::receive,
    DeleteMessage => settling::delete,
    DeleteMessageBatch => settling::delete_batch,
    ChangeMessageVisibility => settling::change_visibility,
    ChangeMessageVisibilityBatch => settling::change_visibility_batch,

    CreateQueue => queues::create,
    GetQueueUrl => queues::url,
    ListQueues => queues::list,
    ListDeadLetterSourceQueues => queues::list_sources,
    PurgeQueue => queues::purge,
    DeleteQueue => queues::delete,
    GetQueueAttributes => attributes::get,
    SetQueueAttributes => attributes::set,
    ListQueueTags => tags::list,
    TagQueue => tags::add,
    UntagQueue => tags::remove,
    AddPermission => permissions::add,
    RemovePermission => permissions::remove,

    StartMessageMoveTask => moves::start,
    ListMessageMoveTasks => moves::list,
    CancelMessageMoveTask => moves::cancel,
}
