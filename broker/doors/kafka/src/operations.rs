//! Kafka's operations, and which of them a caller's token allows.

use tidelog_broker_engine::access::{Caller, Need, Use};

pub(super) const ANY: i8 = 1;
pub(super) const ALL: i8 = 2;
pub(super) const READ: i8 = 3;
pub(super) const WRITE: i8 = 4;
const CREATE: i8 = 5;
const DELETE: i8 = 6;
const ALTER: i8 = 7;
pub(super) const DESCRIBE: i8 = 8;
const CLUSTER_ACTION: i8 = 9;
pub(super) const DESCRIBE_CONFIGS: i8 = 10;
const ALTER_CONFIGS: i8 = 11;
const IDEMPOTENT_WRITE: i8 = 12;

/// In the place of the operations, where a request has not asked for them.
pub(super) const NOT_ASKED: i32 = i32::MIN;

const SEEING: (Use, &[i8]) = (Use::See, &[DESCRIBE, DESCRIBE_CONFIGS]);
const CHANGE: Use = Use::Change("");

pub(super) fn on_topic(caller: &Caller, name: &str) -> i32 {
    let uses =
        [SEEING, (Use::Read, &[READ]), (Use::Publish, &[WRITE]), (CHANGE, &[CREATE, DELETE, ALTER, ALTER_CONFIGS])];
    allowed(&uses, |purpose| caller.may(Need::Topic(purpose, name)))
}

pub(super) fn on_group(caller: &Caller, name: &str) -> i32 {
    let uses = [SEEING, (Use::Acknowledge, &[READ]), (CHANGE, &[DELETE, ALTER_CONFIGS])];
    allowed(&uses, |purpose| caller.may(Need::Group(purpose, name)))
}

pub(super) fn on_cluster(caller: &Caller) -> i32 {
    let uses = [SEEING, (Use::Publish, &[IDEMPOTENT_WRITE]), (CHANGE, &[CREATE, ALTER, CLUSTER_ACTION, ALTER_CONFIGS])];
    allowed(&uses, |purpose| {
        caller.may(if purpose == Use::Publish { Need::Somewhere(purpose) } else { Need::Cluster(purpose, "") })
    })
}

/// A bit for each operation.
fn allowed(uses: &[(Use, &[i8])], may: impl Fn(Use) -> bool) -> i32 {
    uses.iter().filter(|(purpose, _)| may(*purpose)).flat_map(|(_, operations)| *operations).map(|bit| 1 << bit).sum()
}
