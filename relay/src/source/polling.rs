//! Polling: the lowest ids in the table. Each look starts at the bottom, so it finds a row that has committed late.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::lowest_ids;
use crate::Result;
use crate::outbox::{Outbox, has_trigger};
use crate::postgres::Session;

/// Where no notifications come, the pause between two looks is this share of the time since the last row, at least
/// the shortest pause, and at most the poll interval. So a busy outbox is read at once, and an idle one costs little.
const PAUSES_PER_SILENCE: u32 = 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);

pub(crate) struct Polling {
    /// The trigger is silent on a server that allows two-phase commit.
    is_trigger_silent: bool,
    last_row_at: Instant,
}

impl Polling {
    pub(super) async fn start(session: &Session, outbox: &Outbox) -> Result<Self> {
        session.script(&format!("LISTEN tidelog_{}", outbox.oid)).await?;
        let has_trigger = has_trigger(session, outbox.oid).await?;
        if !has_trigger {
            tracing::warn!("rows wait for --poll-interval, since no trigger tells of them; `relay init` makes one");
        }
        let may_prepare = session.value("SELECT current_setting('max_prepared_transactions') <> '0'", &[]).await?;
        Ok(Self { is_trigger_silent: has_trigger && may_prepare, last_row_at: Instant::now() })
    }

    pub(super) async fn next(&mut self, session: &Session, outbox: &Outbox) -> Result<Vec<i64>> {
        let ids = lowest_ids(session, outbox, i64::MAX).await?;
        if !ids.is_empty() {
            self.last_row_at = Instant::now();
        }
        Ok(ids)
    }

    pub(super) async fn wait(&self, session: &Session) {
        if self.is_trigger_silent {
            let pause = SHORTEST_PAUSE.max(self.last_row_at.elapsed() / PAUSES_PER_SILENCE);
            drop(timeout(pause, session.notified()).await);
        } else {
            session.notified().await;
        }
    }
}
