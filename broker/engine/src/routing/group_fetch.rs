//! What a fetch on behalf of a group adds at the owner: it keeps keys in order across a growth of the topic, and counts
//! what retention has taken.
//!
//! The owner is the place for both. Whatever it has stored after a growth, its catalog shows that growth, while a member
//! may hear of it late. The offsets in its catalog may be old, but then it only waits longer.

use std::time::Duration;

use tidelog_metadata::Catalog;
use tidelog_proto::{Error, ErrorCode, FetchLimits, Fetched, Offset, Position, Result};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Route, Router};
use crate::partition::OwnedPartition;

/// The catalog changes with every commit, and a look at it may cover all the topic's partitions.
const LOOK_GAP: Duration = Duration::from_millis(10);

impl Router {
    pub(super) async fn fetch_for_group(
        &self,
        partition: &OwnedPartition,
        route: &Route,
        from: Position,
        limits: FetchLimits,
    ) -> Result<Fetched> {
        let (metadata, answer_by) = (self.metadata(), Instant::now() + limits.wait);
        loop {
            let wait = answer_by.saturating_duration_since(Instant::now());
            let mut fetched = fetch_or_miss(partition, route, from, FetchLimits { wait, ..limits }).await?;
            let mut catalogs = metadata.watch();
            let catalog = catalogs.borrow_and_update().clone();
            let up_to = fetched.next_offset();
            let Some(limit) = growth_limit(&catalog, route, up_to) else { return Ok(fetched) };

            // No batch spans a growth. Nor may a gap be passed, since a commit beyond the limit would lift it.
            let asked = if let Position::Offset(offset) = from { offset } else { fetched.offset };
            fetched.batches.retain(|batch| batch.first_offset < limit);
            if fetched.batches.is_empty() {
                fetched.offset = limit.max(asked);
            }
            if fetched.next_offset() > asked {
                return Ok(fetched);
            }
            let lifted = async {
                while catalogs.changed().await.is_ok() {
                    let catalog = catalogs.borrow_and_update().clone();
                    if growth_limit(&catalog, route, up_to) != Some(limit) {
                        return;
                    }
                    sleep(LOOK_GAP).await;
                }
            };
            if timeout_at(answer_by, lifted).await.is_err() {
                return Ok(fetched);
            }
        }
    }
}

fn growth_limit(catalog: &Catalog, route: &Route, up_to: Offset) -> Option<Offset> {
    let topic = catalog.topic(route.topic.id).filter(|topic| !topic.growths.is_empty())?;
    catalog.growth_limit(catalog.group_named(&route.group).map(|group| group.id), topic, route.partition, up_to)
}

/// A fetch that fails with the number of messages that retention has removed from `from` on, if there were any.
async fn fetch_or_miss(
    partition: &OwnedPartition,
    route: &Route,
    from: Position,
    mut limits: FetchLimits,
) -> Result<Fetched> {
    let mut at = from;
    loop {
        match (partition.fetch(at, limits, route.reader()).await, from) {
            (Err(Error { code: ErrorCode::OffsetOutOfRange, offsets: Some(kept), .. }), Position::Offset(offset))
                if offset < kept.start =>
            {
                match partition.count_messages(offset..kept.start, route.reader()).await? {
                    0 => (at, limits.wait) = (Position::Offset(kept.start), Duration::ZERO),
                    count => return Err(Error::messages_missed(count, offset..kept.start)),
                }
            }
            (fetched, _) => return fetched,
        }
    }
}
