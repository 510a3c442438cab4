//! Who may do what. A door turns a secret into a [`Caller`], and passes that to a service. The service looks its
//! operation up in [`rules`], and has the caller admitted.
//!
//! The broker that a client talks to decides. What it then forwards travels as a node's call, which may do anything.

mod authenticator;

mod caller;
mod passes;
pub mod rules;
mod scram;

use tidelog_proto::access::Right;
use tidelog_proto::limits::NAME_BYTES;

pub use self::authenticator::{Authenticator, Signer};
pub use self::caller::Caller;
pub(crate) use self::scram::keys_of as scram_keys;
pub use self::scram::{Challenge, ScramHash};

/// The target under which administrative calls are logged.
pub const AUDIT_LOG: &str = "tidelog::audit";

/// What a call does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Describes, and shows no part of any message.
    See,
    /// Stores messages.
    Publish,
    /// Shows messages.
    Read,
    /// Commits or settles what was read.
    Acknowledge,
    /// Administers. The audit log gets this name for it.
    Change(&'static str),
}

impl Use {
    /// The right that this takes.
    pub fn right(self) -> Right {
        match self {
            Self::See => Right::Monitor,
            Self::Publish => Right::Produce,
            Self::Read | Self::Acknowledge => Right::Consume,
            Self::Change(_) => Right::Admin,
        }
    }
}

/// What a call does, and to what.
#[derive(Clone, Copy, Debug)]
pub enum Need<'a> {
    /// Any token will do. A listing then shows only what the token may see.
    Token,
    /// The right on some topic or other, for a call that names none.
    Somewhere(Use),
    /// A topic.
    Topic(Use, &'a str),
    /// A topic, and one of its subscriptions.
    Subscription(Use, &'a str, &'a str),
    /// The right on every topic that the group reads.
    Group(Use, &'a str),
    /// A transactional id. One that a broker has made up belongs to the token that it was made for.
    Transaction(Use, &'a str),
    /// The right on `*`, for the node or token of this name, or for the cluster as a whole if it is empty.
    Cluster(Use, &'a str),
    /// Only another broker may call this.
    Node,
}

impl Need<'_> {
    /// What the call does.
    pub fn purpose(self) -> Option<Use> {
        match self {
            Self::Token | Self::Node => None,
            Self::Somewhere(done) | Self::Topic(done, _) | Self::Subscription(done, ..) => Some(done),
            Self::Transaction(done, _) | Self::Group(done, _) | Self::Cluster(done, _) => Some(done),
        }
    }

    /// For the log. The names come from outside, and have not been checked yet.
    fn target(self) -> String {
        let cut = |name: &str| name[..name.floor_char_boundary(NAME_BYTES)].to_owned();
        match self {
            Self::Token | Self::Somewhere(_) | Self::Node => String::new(),
            Self::Topic(_, name) | Self::Group(_, name) | Self::Transaction(_, name) | Self::Cluster(_, name) => {
                cut(name)
            }
            Self::Subscription(_, topic, name) => format!("{}/{}", cut(topic), cut(name)),
        }
    }
}
