//! The times of the metadata service that depend on each other. The compiler checks their relations.
//!
//! A time that nothing else depends on stands where it is used. Those between members are for a quick network and disk,
//! and `raft/pulse.rs` stretches them.

use std::time::Duration;

/// How often a broker or bookie tells the leader that it is alive, and the leader the other members.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);

/// A node that has been silent for this long is taken for dead.
pub(crate) const NODE_SILENCE: Duration = Duration::from_millis(600);

/// How often the leader looks at its nodes.
pub(crate) const LEADER_TICK: Duration = Duration::from_millis(100);

/// A longer gap between two ticks means that the leader was stalled, and not that its nodes were silent.
pub(crate) const LEADER_STALL: Duration = Duration::from_millis(250);

/// While a majority has been silent for this long, the silence of nodes is not held against them.
pub(crate) const OUT_OF_TOUCH: Duration = Duration::from_millis(300);

/// A member that has not answered for this long is down, and a leader without a majority gives up.
pub(crate) const SILENT_MEMBER: Duration = Duration::from_millis(700);

/// A member that has heard its leader within this time helps no other to be elected.
pub(crate) const LEASE: Duration = Duration::from_millis(450);

/// The longest that a member may take over a call. A group does not work over a network or disks that are slower.
pub(crate) const RAFT_CALL: Duration = Duration::from_secs(2);

/// The same for a vote, which takes a new connection and two flushes.
pub(crate) const VOTE_CALL: Duration = Duration::from_secs(4);

const _: () = {
    assert!(LEASE.as_millis() > 4 * HEARTBEAT_INTERVAL.as_millis(), "a few late heartbeats must not end a leadership");
    assert!(VOTE_CALL.as_millis() > RAFT_CALL.as_millis(), "openraft refuses any other order");
};

const _: () = {
    assert!(
        NODE_SILENCE.as_millis() >= 6 * HEARTBEAT_INTERVAL.as_millis(),
        "a few late heartbeats must not move partitions"
    );
    assert!(LEADER_STALL.as_millis() > 2 * LEADER_TICK.as_millis(), "one late tick is no stall");
    assert!(
        OUT_OF_TOUCH.as_millis() < NODE_SILENCE.as_millis(),
        "a leader that is cut off must notice before it blames its nodes"
    );
    assert!(OUT_OF_TOUCH.as_millis() < SILENT_MEMBER.as_millis(), "and before it gives up");
};

/// How often the leader says something to those who follow the catalog.
pub(crate) const KEEP_ALIVE: Duration = Duration::from_millis(400);

/// A follower that has heard nothing for this long looks for another leader.
pub(crate) const LEADER_SILENCE: Duration = Duration::from_secs(1);

/// What a new leader allows, so that nodes can first give up on the old one and find it.
pub(crate) const FIRST_GRACE: Duration = Duration::from_millis(1500);

/// After such a stall, nodes may have closed their streams because they took the leader for dead.
pub(crate) const LONG_STALL: Duration = Duration::from_secs(2);

/// Unless every peer has answered, no vote is given for this long, so that brokers and bookies find this member first.
pub(crate) const HEARING: Duration = Duration::from_secs(2);

const _: () = {
    assert!(
        LEADER_SILENCE.as_millis() > 2 * KEEP_ALIVE.as_millis(),
        "one late keep-alive must not make a follower leave"
    );
    assert!(FIRST_GRACE.as_millis() > LEADER_SILENCE.as_millis(), "nodes must have time to give up on the old leader");
    assert!(LONG_STALL.as_millis() > LEADER_SILENCE.as_millis(), "no node leaves after a shorter stall");
    assert!(
        HEARING.as_millis() > LEADER_SILENCE.as_millis(),
        "nodes must have time to find a member that has restarted"
    );
};

/// How long an object outlives its place in the catalog, for readers with an older one.
pub const READER_GRACE: Duration = Duration::from_secs(10);

/// An owner that has not released a partition after this long loses it anyway.
pub const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

const _: () = {
    assert!(RELEASE_TIMEOUT.as_millis() > NODE_SILENCE.as_millis(), "a dead owner is replaced without this wait");
};
