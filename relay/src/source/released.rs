//! The rows that were set aside and are free to go: those whose key's first row has no reason, or is gone.
//!
//! An operator frees them with plain SQL as well as with a command, so nothing tells the relay. It walks the table in
//! order instead, one step between two rounds, and rests after each walk for many times as long as that took.

use std::time::Duration;

use tokio::time::Instant;

use super::ROUND_ROWS;
use crate::Result;
use crate::metrics::Metrics;
use crate::outbox::Outbox;
use crate::postgres::Session;

const SHORTEST_REST: Duration = Duration::from_secs(1);
const REST_FACTOR: u32 = 10;

/// One walk.
pub(crate) struct Released {
    starts_at: Instant,
    /// The rows up to this position that are still there were held when the walk passed them.
    passed: i64,
    /// The latest step: each row's position, and whether it is free.
    step: Vec<(i64, bool)>,
    held_rows: i64,
    spent: Duration,
}

impl Released {
    pub(crate) fn after(rest: Duration) -> Self {
        Self { starts_at: Instant::now() + rest, passed: 0, step: Vec::new(), held_rows: 0, spent: Duration::ZERO }
    }

    /// Whether there is a step to take now.
    pub(crate) fn is_walking(&self) -> bool {
        Instant::now() >= self.starts_at
    }

    /// The positions for a round. They come again until they are [done](Self::done).
    pub(crate) async fn next(&mut self, session: &Session, outbox: &Outbox, metrics: &Metrics) -> Result<Vec<i64>> {
        let (aside, is_ours, began) = (&outbox.aside, outbox.is_ours(), Instant::now());
        // A first row that is freed behind the walk's back keeps its key waiting for the next walk.
        let step = format!(
            "WITH step AS (
                SELECT position, reason, outbox, sha256(key) AS digest FROM {aside}
                WHERE {is_ours} AND position > $1 ORDER BY position LIMIT {ROUND_ROWS}
            ), by_key AS MATERIALIZED (
                SELECT array_agg(position) AS positions, array_agg(reason) AS reasons, digest IS NULL OR (
                    SELECT reason IS NULL AND position > $1 FROM {aside} first
                    WHERE key IS NOT NULL AND (outbox, sha256(key)) >= (step.outbox, digest)
                    ORDER BY outbox, sha256(key), position LIMIT 1
                ) AS is_free
                FROM step GROUP BY outbox, digest
            )
            SELECT position, is_free AND reason IS NULL FROM by_key, unnest(positions, reasons) own (position, reason)
            ORDER BY position"
        );
        self.step = session.rows(&step, &[&self.passed]).await?.iter().map(|row| (row.get(0), row.get(1))).collect();
        self.spent += began.elapsed();
        if self.step.is_empty() {
            metrics.aside_rows.set(self.held_rows);
            *self = Self::after(SHORTEST_REST.max(self.spent * REST_FACTOR));
        }
        Ok(self.step.iter().filter(|(_, is_free)| *is_free).map(|(position, _)| *position).collect())
    }

    /// Goes on to the first free row that is still `open`, given the positions that are `gone`. Both are in order.
    pub(crate) fn done(&mut self, open: Option<i64>, gone: &[i64]) {
        for (position, _) in self.step.drain(..).take_while(|(position, _)| open != Some(*position)) {
            self.passed = position;
            self.held_rows += i64::from(gone.binary_search(&position).is_err());
        }
    }
}
