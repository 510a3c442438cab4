//! The records and commands of transactions.

use tidelog_proto::TransactionId;
use tidelog_proto::wire::transaction::v1 as transaction;

use super::mapping::{by_fields, by_functions, by_variants, required_in_fields};
use super::pb;
use super::pb::transaction_command::Command as Kind;
use crate::{Committer, Pending, PendingOffsets, TransactionCommand};

by_variants! {
    TransactionCommand = TransactionCommand.command: Kind;
    messages {
        Pend { transaction, group, by, notes } = Pend(PendOffsets);
        Conclude { transaction, is_commit } = Conclude(ConcludeOffsets);
    }
    values {}
}

by_fields! {
    Pending = Pending { number, groups, ended_at }
    PendingOffsets = PendingOffsets { notes, only_raises }
    Committer = Committer { member, generation }
}

by_functions! { [TransactionId] = [transaction::TransactionId]: |it| it.into(), |wire, _| Ok(wire.into()); }
required_in_fields!(TransactionId = transaction::TransactionId);
