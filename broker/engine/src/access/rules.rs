//! What each operation needs of its caller.
//!
//! The services enforce these rules. A door may ask beforehand, with [`Caller::precheck`](super::Caller::precheck), so as
//! not to read or explain a request that would be refused.

use self::Rule::{Cluster, Group, Subscription, Topic, Transaction};
use super::Use::{Acknowledge, Change, Publish, Read, See};
use super::{Need, Use};

/// A [`Need`] without the names of what it is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "`Need` says it")]
pub enum Rule {
    Token,
    Topic(Use),
    Subscription(Use),
    Group(Use),
    Transaction(Use),
    Cluster(Use),
}

impl Rule {
    /// The need for one topic, group, transactional id, node or token.
    pub fn on(self, name: &str) -> Need<'_> {
        self.on_subscription(name, "")
    }

    /// The need for one subscription of a topic.
    pub fn on_subscription<'a>(self, name: &'a str, subscription: &'a str) -> Need<'a> {
        match self {
            Self::Token => Need::Token,
            Topic(done) => Need::Topic(done, name),
            Subscription(done) => Need::Subscription(done, name, subscription),
            Group(done) => Need::Group(done, name),
            Transaction(done) => Need::Transaction(done, name),
            Cluster(done) => Need::Cluster(done, name),
        }
    }
}

macro_rules! rules {
    ($($name:ident = $rule:expr;)*) => {
        $(#[doc = concat!("`", stringify!($rule), "`")] pub const $name: Rule = $rule;)*
    };
}

rules! {
    SEE_TOPIC = Topic(See);
    PUBLISH = Topic(Publish);
    READ = Topic(Read);
    CREATE_TOPIC = Topic(Change("create topic"));
    ALTER_TOPIC = Topic(Change("alter topic"));
    DELETE_TOPIC = Topic(Change("delete topic"));
    RESTORE_TOPIC = Topic(Change("restore topic"));
    ERASE_TOPIC = Topic(Change("erase topic"));
    BEGIN_MIRROR = Topic(Change("begin mirror"));
    COPY = Topic(Change("copy messages"));
    END_MIRROR = Topic(Change("end mirror"));
    OFFLOAD_TOPIC = Topic(Change("offload topic"));
    DELETE_RECORDS = Topic(Change("delete records"));

    SEE_GROUP = Group(See);
    COMMIT = Group(Acknowledge);
    COMMIT_IN_TOPIC = Topic(Acknowledge);
    SEEK_GROUP = Group(Change("seek group"));
    REDRIVE_GROUP = Group(Change("redrive group"));
    DELETE_GROUP = Group(Change("delete group"));
    DELETE_OFFSETS = Group(Change("delete offsets"));
    ALTER_GROUP = Group(Change("alter group"));

    SEE_SUBSCRIPTION = Subscription(See);
    RECEIVE = Subscription(Read);
    SETTLE = Subscription(Acknowledge);
    CREATE_SUBSCRIPTION = Subscription(Change("create subscription"));
    ALTER_SUBSCRIPTION = Subscription(Change("alter subscription"));
    DELETE_SUBSCRIPTION = Subscription(Change("delete subscription"));
    RESTORE_SUBSCRIPTION = Subscription(Change("restore subscription"));
    ERASE_SUBSCRIPTION = Subscription(Change("erase subscription"));
    CANCEL_MESSAGES = Subscription(Change("cancel messages"));
    SEEK_SUBSCRIPTION = Subscription(Change("seek subscription"));
    REDRIVE_SUBSCRIPTION = Subscription(Change("redrive subscription"));
    PURGE_SUBSCRIPTION = Subscription(Change("purge subscription"));

    SEE_TRANSACTION = Transaction(See);
    TRANSACT = Transaction(Publish);
    ABORT_TRANSACTION = Transaction(Change("abort transaction"));

    MONITOR = Cluster(See);
    DRAIN_BROKER = Cluster(Change("drain broker"));
    UNDO_DRAIN = Cluster(Change("undo drain"));
    DECOMMISSION_BOOKIE = Cluster(Change("decommission bookie"));
    UNDO_DECOMMISSION = Cluster(Change("undo decommission"));
    REPLACE_METADATA_NODE = Cluster(Change("replace metadata node"));
    REOPEN_TOPIC = Cluster(Change("reopen topic"));
    CREATE_TOKEN = Cluster(Change("create token"));
    LIST_TOKENS = Cluster(Change("list tokens"));
    ROTATE_TOKEN = Cluster(Change("rotate token"));
    REVOKE_TOKEN = Cluster(Change("revoke token"));
}
