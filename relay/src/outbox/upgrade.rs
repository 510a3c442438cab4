//! Brings an outbox from version 1 of its tables to version 2, whose rows have stamps.
//!
//! In version 1 a message id started with the outbox's id. The rows that are there get that id as their stamp, so one
//! that was published before the upgrade and is published again after it is known as a repeat.

use super::schema::{notify_function, stamps};
use super::{Layout, Outbox};
use crate::postgres::Session;
use crate::{Error, Result};

impl Outbox {
    /// Upgrades the tables if they need it and the user may. Only the holder of the lease does so, since a relay of
    /// version 1 that is still at work would ignore the stamps.
    pub(crate) async fn upgraded(self, session: &Session) -> Result<Self> {
        if self.is_stamped {
            return Ok(self);
        }
        if let Err(error) = self.upgrade(session).await {
            tracing::warn!(
                "the rows of {} have no stamps, so new ones would pass for repeats if their ids went back; run \
                 `tidelog relay init` as its owner. The relay could not add them: {error}",
                self.table
            );
            return Ok(self);
        }
        tracing::info!("added the column tidelog_stamp to {}", self.table);
        Self::open(session, &self.layout).await
    }

    async fn upgrade(&self, session: &Session) -> Result<()> {
        let Self { oid, layout: layout @ Layout { schema, table, .. }, .. } = self;
        let others = "
            SELECT pubname::text FROM pg_publication_tables
            WHERE schemaname::text = $1 AND tablename::text = $2 AND NOT starts_with(pubname, 'tidelog_')";
        let names = (schema.as_ref().map(|name| &name.0), &table.0);
        if let Some(other) = session.column::<String>(others, &[&names.0, &names.1]).await?.pop() {
            return Err(Error::Setup(format!("the subscribers of publication {other:?} must get the column first")));
        }
        let function = if has_trigger(session, *oid).await? { notify_function(layout) } else { String::new() };
        // Writers queue up behind a statement that waits for the table's lock, so it does not wait for long.
        session.script(&format!("SET LOCAL lock_timeout = '1s';\n{}\n{function}", stamps(layout))).await
    }
}

/// Whether the table has the trigger that notifies a relay.
pub(crate) async fn has_trigger(session: &Session, table: u32) -> Result<bool> {
    let ask = "SELECT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = $1 AND tgname = 'tidelog_notify')";
    session.value(ask, &[&table]).await
}
