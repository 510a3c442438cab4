//! The protobuf forms of what is kept for SQS's clients.

use tidelog_proto::Error;

use super::mapping::{by_cases, by_fields, by_functions};
use super::pb;
use crate::{MoveState, MoveTarget, MoveTask, SqsRecord};

by_fields! {
    SqsRecord = SqsRecord { token, owns_topic, created_at, modified_at, purged_at, attributes, tags, moves }
    MoveTask = MoveTask { id, started_at, target, per_second, to_move, moved, state }
}

by_cases! {
    MoveTarget = pb::MoveTarget;
    name, topic, subscription:
        [MoveTarget { name, key: (topic, subscription) }] [pb::MoveTarget { name, topic, subscription }];
}

by_functions! {
    [MoveState] = [i32]: |it| it.into(),
        |wire, field| wire.try_into().map_err(|_| Error::invalid(format!("`{field}` has no value {wire}")));
}
