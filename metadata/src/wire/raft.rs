//! Raft's own types. They are openraft's, so these are functions and not `From` implementations.

use std::sync::Arc;

use openraft::impls::leader_id_adv::LeaderId;
use openraft::{EntryPayload, Membership};
use tidelog_proto::{Error, Result};

use super::pb::log_entry::Payload;
use super::{in_pieces, pb, required};
use crate::raft::{Entry, Incarnation, LogId, Peer, Proposal, Snapshot, SnapshotMeta, StoredMembership, Vote};
use crate::{Catalog, Change};

pub(crate) fn log_id_to_wire(id: LogId) -> pb::LogId {
    pb::LogId { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
}

pub(crate) fn log_id_from_wire(wire: pb::LogId) -> LogId {
    LogId::new(LeaderId { term: wire.term, node_id: wire.leader }, wire.index)
}

pub(crate) fn vote_to_wire(vote: Vote) -> pb::Vote {
    pb::Vote { term: vote.leader_id.term, candidate: vote.leader_id.node_id, committed: vote.committed }
}

pub(crate) fn vote_from_wire(wire: Option<pb::Vote>) -> Result<Vote> {
    let pb::Vote { term, candidate, committed } = required("vote", wire)?;
    Ok(Vote { leader_id: LeaderId { term, node_id: candidate }, committed })
}

pub(crate) fn entry_to_wire(entry: &Entry) -> pb::LogEntry {
    let payload = match &entry.payload {
        EntryPayload::Blank => Payload::Blank(pb::Blank {}),
        EntryPayload::Normal(Proposal { base, changes }) => {
            Payload::Proposal(pb::Proposal { base: *base, changes: changes.iter().cloned().map(Into::into).collect() })
        }
        EntryPayload::Membership(membership) => Payload::Membership(membership_to_wire(membership)),
    };
    pb::LogEntry { id: Some(log_id_to_wire(entry.log_id)), payload: Some(payload) }
}

pub(crate) fn entry_from_wire(wire: pb::LogEntry) -> Result<Entry> {
    let payload = match required("payload", wire.payload)? {
        Payload::Blank(pb::Blank {}) => EntryPayload::Blank,
        Payload::Proposal(pb::Proposal { base, changes }) => {
            let changes = changes.into_iter().map(Change::try_from).collect::<Result<_>>()?;
            EntryPayload::Normal(Proposal { base, changes })
        }
        Payload::Membership(membership) => EntryPayload::Membership(membership_from_wire(membership)?),
    };
    Ok(Entry { log_id: log_id_from_wire(required("id", wire.id)?), payload })
}

fn membership_to_wire(membership: &Membership<Incarnation, Peer>) -> pb::Membership {
    let voters = membership.get_joint_config().iter();
    let peer = |Peer { id, address, joined }| pb::Peer { id, address, joined };
    pb::Membership {
        voters: voters.map(|voters| pb::Voters { incarnations: voters.iter().copied().collect() }).collect(),
        peers: membership.nodes().map(|(incarnation, known)| (*incarnation, peer(known.clone()))).collect(),
    }
}

fn membership_from_wire(wire: pb::Membership) -> Result<Membership<Incarnation, Peer>> {
    let voters = wire.voters.into_iter().map(|voters| voters.incarnations.into_iter().collect()).collect();
    let peer = |(incarnation, pb::Peer { id, address, joined })| (incarnation, Peer { id, address, joined });
    let peers: std::collections::BTreeMap<_, _> = wire.peers.into_iter().map(peer).collect();
    Membership::new(voters, peers).map_err(|error| Error::invalid(error.to_string()))
}

/// A snapshot in pieces. `nothing` is an empty catalog for the iterator to borrow.
pub(crate) fn snapshot_to_wire<'a>(
    snapshot: &'a Snapshot,
    nothing: &'a Catalog,
) -> impl Iterator<Item = pb::SnapshotPiece> + 'a {
    let Snapshot { meta, snapshot: catalog } = snapshot;
    in_pieces(catalog.changes_since(nothing)).map(|(changes, last)| pb::SnapshotPiece {
        changes,
        head: last.then(|| pb::SnapshotHead {
            last: meta.last_log_id.map(log_id_to_wire),
            membership_id: meta.last_membership.log_id().map(log_id_to_wire),
            membership: Some(membership_to_wire(meta.last_membership.membership())),
            version: catalog.version,
        }),
    })
}

/// Adds the next piece to `draft`, which starts empty, and returns the snapshot if that was its last piece.
pub(crate) fn snapshot_from_wire(draft: &mut Catalog, piece: pb::SnapshotPiece) -> Result<Option<Snapshot>> {
    for change in piece.changes {
        draft.apply(change.try_into()?);
    }
    let Some(head) = piece.head else { return Ok(None) };
    draft.version = head.version;
    let membership = membership_from_wire(required("membership", head.membership)?)?;
    let meta = SnapshotMeta {
        last_log_id: head.last.map(log_id_from_wire),
        last_membership: StoredMembership::new(head.membership_id.map(log_id_from_wire), membership),
    };
    Ok(Some(Snapshot { meta, snapshot: Arc::new(std::mem::take(draft)) }))
}
