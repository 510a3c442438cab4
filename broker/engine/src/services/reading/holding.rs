//! Reads for a caller, within the memory that answers share.
//!
//! How large a read is shows only afterwards. So one that turns out not to fit is dropped, and made again once there is
//! room. Whoever waits holds nothing.

use std::time::Duration;

use tidelog_node::server::{AnswerMemory, Held};
use tidelog_proto::{Error, ErrorCode, FetchLimits, Fetched, Position, Result};
use tokio::time::timeout;

use crate::routing::{Route, Router};

/// Long enough for several rounds of connections that read nothing to be cut.
const PATIENCE: Duration = Duration::from_secs(10);

/// What [`Router::fetch`] gives, and the memory for it.
pub(crate) async fn fetch(
    router: &Router,
    memory: &AnswerMemory,
    route: &Route,
    mut from: Position,
    mut limits: FetchLimits,
) -> Result<(Fetched, Held)> {
    let mut held = memory.hold_nothing();
    loop {
        let fetched = router.fetch(route, from, limits).await?;
        let size_bytes = fetched.size_bytes();
        if held.try_resize(size_bytes) {
            return Ok((fetched, held));
        }
        // More may have been published by the next try, which must not outgrow what it has waited for.
        (from, limits) =
            (Position::Offset(fetched.offset), FetchLimits { max_bytes: size_bytes.min(limits.max_bytes), ..limits });
        drop(fetched);
        wait_for(&mut held, size_bytes).await?;
    }
}

/// Gives up what is `held`, and waits for this much in its place.
pub(crate) async fn wait_for(held: &mut Held, size_bytes: usize) -> Result<()> {
    let full = |_| Error::new(ErrorCode::Overloaded, "the broker is full of answers that are on their way; try again");
    Box::pin(timeout(PATIENCE, held.wait_for(size_bytes))).await.map_err(full)
}
