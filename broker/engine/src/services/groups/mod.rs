//! Groups: their members, offsets and dead letters.
//!
//! A broker keeps nothing of a group. It coordinates the members whose streams it has: it turns what they say into
//! commands, and tells them what the catalog says. So any broker can take a member over at any time.

mod attendance;
mod describe;
pub mod kafka;
mod member;
mod offsets;
mod redrive;
mod seek;

use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::{Catalog, Group, GroupCommand};
use tidelog_proto::{Error, Result, check_group_name};
use tokio::time::timeout;

pub(super) use self::attendance::Attendance;
use crate::access::{Caller, rules};
use crate::routing::Router;

/// Long enough for metadata to elect a leader.
const OFFSETS_PATIENCE: Duration = Duration::from_secs(2);

/// The service for groups. Cheap to clone.
#[derive(Clone)]
pub struct Groups {
    pub(super) router: Router,
    pub(super) attendance: Attendance,
}

impl Groups {
    /// The group called `name`, and a catalog with its latest offsets.
    async fn named(&self, name: &str) -> Result<(Arc<Group>, Arc<Catalog>)> {
        check_group_name(name)?;
        let catalog = self.with_offsets_of(name).await?;
        Ok((catalog.group_named(name).cloned().ok_or_else(|| Error::group_not_found(name))?, catalog))
    }

    async fn with_offsets_of(&self, name: &str) -> Result<Arc<Catalog>> {
        let silent =
            |_| Error::unavailable("the metadata service, which has the group's offsets, does not answer; try again");
        Ok(timeout(OFFSETS_PATIENCE, self.router.metadata().sync_groups(vec![name.to_owned()]))
            .await
            .map_err(silent)??)
    }

    /// Deletes a group that has no members, with its offsets.
    pub async fn delete(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.admit(rules::DELETE_GROUP.on(name)).await?;
        let (group, _) = self.named(name).await?;
        self.router.metadata().propose(GroupCommand::Delete { group: group.id }.into()).await?;
        Ok(())
    }
}
