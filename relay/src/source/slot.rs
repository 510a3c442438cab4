//! The replication slot, and whether it can be trusted to tell of every row in the table.
//!
//! It can once the rows from before it have been published. `tidelog_outboxes.captured_by` records that, and names the
//! publication that it holds for. A slot that is missing, as after a failover, or lost, or not recorded, is made anew.
//! No row is lost by that, since each is in the table.

use std::time::Duration;

use tokio_postgres::types::PgLsn;

use crate::outbox::Outbox;
use crate::postgres::Session;
use crate::{Error, Result};

/// Making a slot waits for the transactions that are open.
const CREATE_TIME: Duration = Duration::from_secs(600);

/// Where the slot's stream would start, unless there is no slot or its log has been removed.
pub(super) async fn confirmed_position(session: &Session, outbox: &Outbox) -> Result<Option<PgLsn>> {
    let ask = "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = $1 AND wal_status <> 'lost'";
    Ok(session.column(ask, &[&outbox.slot]).await?.pop().flatten())
}

/// Ends the stream of an earlier relay, which may be frozen.
pub(super) async fn free(session: &Session, outbox: &Outbox) -> Result<()> {
    let end = "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots WHERE slot_name = $1";
    session.rows(end, &[&outbox.slot]).await.map(drop)
}

pub(super) async fn is_trusted(session: &Session, outbox: &Outbox, membership: u32) -> Result<bool> {
    let ask = format!("SELECT captured_by FROM {} WHERE {}", outbox.registry, outbox.is_ours());
    let recorded: Option<u32> = session.value(&ask, &[]).await?;
    Ok(recorded == Some(membership) && confirmed_position(session, outbox).await?.is_some())
}

pub(super) async fn record_trust(session: &Session, outbox: &Outbox, membership: Option<u32>) -> Result<()> {
    let record = format!("UPDATE {} SET captured_by = $1 WHERE {}", outbox.registry, outbox.is_ours());
    session.rows(&record, &[&membership]).await.map(drop)
}

/// A table that is restored from a dump has a new oid, and so a new slot. The old one would keep the log for ever.
async fn drop_orphans(session: &Session) -> Result<()> {
    let orphans = "
        SELECT slot_name::text FROM pg_replication_slots JOIN pg_database d ON d.oid = datoid
        WHERE datname = current_database() AND NOT active AND slot_name ~ ('^tidelog_' || d.oid || '_[0-9]+$')
          AND NOT EXISTS (SELECT FROM pg_class WHERE oid::text = split_part(slot_name, '_', 3))";
    for slot in session.column::<String>(orphans, &[]).await? {
        tracing::info!("dropping the replication slot {slot}, whose table is gone");
        session.rows("SELECT pg_drop_replication_slot($1::text::name)", &[&slot]).await?;
    }
    Ok(())
}

/// Makes the slot anew. Returns the highest id that it may not tell of.
pub(super) async fn recreate(session: &Session, outbox: &Outbox) -> Result<i64> {
    let Outbox { slot, table, id_column, .. } = outbox;
    // First, or a crash below would leave a new slot with the old one's trust.
    record_trust(session, outbox, None).await?;
    let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1";
    session.rows(drop, &[slot]).await?;
    drop_orphans(session).await?;
    tracing::info!("creating the replication slot {slot}, which waits for the server's open transactions");
    let create = format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')");
    session.script_within(CREATE_TIME, &create).await?;

    // A transaction is in the log before it is visible. One that the slot has just missed must show below.
    let now: String = session.value("SELECT pg_current_xact_id()::text", &[]).await?;
    let earlier_have_ended = "SELECT pg_snapshot_xmin(pg_current_snapshot()) > $1::text::xid8";
    let wait = async {
        while !session.value::<bool>(earlier_have_ended, &[&now]).await? {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        session.value(&format!("SELECT max({id_column})::bigint FROM {table}"), &[]).await
    };
    let late = |_| Error::Outage("a long transaction holds up the new slot; find it in pg_stat_activity".into());
    let highest: Option<i64> = tokio::time::timeout(CREATE_TIME, wait).await.map_err(late)??;
    Ok(highest.unwrap_or(i64::MIN))
}
