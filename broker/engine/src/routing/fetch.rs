//! A fetch, from a door to the partition's owner.

use std::time::Duration;

use futures::future::BoxFuture;
use tidelog_proto::wire::batch::v1::References;
use tidelog_proto::{FetchLimits, Fetched, Offset, Position, Result, StoredBatch};
use tokio::time::Instant;

use super::route::{Attempts, Owner};
use super::{Route, Router};
use crate::timing;

impl Router {
    /// Reads whole confirmed batches, waiting for the first up to `limits.wait`, through any change of owner.
    pub(crate) fn fetch<'a>(
        &'a self,
        route: &'a Route,
        mut from: Position,
        limits: FetchLimits,
    ) -> BoxFuture<'a, Result<Fetched>> {
        Box::pin(async move {
            let limits = limits.checked()?;
            let answer_by = Instant::now() + limits.wait;
            let mut attempts = Attempts::until(answer_by + timing::OWNER_PATIENCE, self, route);
            loop {
                // Only an offset is waited at. "Latest" would mean a later place to the next owner, and skip messages.
                let at_offset = matches!(from, Position::Offset(_));
                let wait = if at_offset { answer_by.saturating_duration_since(Instant::now()) } else { Duration::ZERO };
                match self.fetch_once(route, from, FetchLimits { wait, ..limits }).await {
                    Ok(empty) if empty.batches.is_empty() && !at_offset && !limits.wait.is_zero() => {
                        from = Position::Offset(empty.offset);
                    }
                    Ok(fetched) => {
                        if route.is_from_afar {
                            self.context().metrics.cross_zone.clients.inc_by(fetched.size_bytes() as u64);
                        }
                        return Ok(fetched);
                    }
                    Err(error) => attempts.after(error).await?,
                }
            }
        })
    }

    /// References for batches that have just been fetched, unless the partition has left this broker since.
    pub(crate) fn references(&self, route: &Route, batches: &[StoredBatch]) -> Option<References> {
        if let Ok(Owner::Here(partition)) = self.owner(route) { Some(partition.references(batches)) } else { None }
    }

    /// The offset that a position stands for, which is no later than the partition's end.
    pub(crate) async fn locate(&self, route: &Route, position: Position) -> Result<Offset> {
        let least = FetchLimits { max_messages: 1, max_bytes: 1, wait: Duration::ZERO };
        Ok(self.fetch(route, position, least).await?.offset)
    }

    async fn fetch_once(&self, route: &Route, from: Position, limits: FetchLimits) -> Result<Fetched> {
        match self.owner(route)? {
            Owner::Here(partition) if route.group.is_empty() => partition.fetch(from, limits, route.reader()).await,
            Owner::Here(partition) => Box::pin(self.fetch_for_group(&partition, route, from, limits)).await,
            Owner::There(owner) => Box::pin(self.forward_fetch(route, &owner, from, limits)).await,
        }
    }
}
