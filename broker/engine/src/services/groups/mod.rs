//! Groups: their members, offsets and dead letters.
//!
//! A broker keeps nothing of a group. It coordinates the members whose streams it has: it turns what they say into
//! commands, and tells them what the catalog says. So any broker can take a member over at any time.

mod attendance;
mod describe;
mod kafka;
mod member;
mod offsets;
mod redrive;
mod seek;

use std::sync::Arc;

use tidelog_metadata::{Catalog, Group, GroupCommand};
use tidelog_proto::{Error, Result, check_name};

pub(super) use self::attendance::Attendance;
use crate::access::{Caller, rules};
use crate::routing::Router;

/// The service for groups. Cheap to clone.
#[derive(Clone)]
pub struct Groups {
    pub(super) router: Router,
    pub(super) attendance: Attendance,
}

impl Groups {
    /// The group called `name`, and the catalog that it was found in.
    async fn named(&self, name: &str) -> Result<(Arc<Group>, Arc<Catalog>)> {
        check_name("group", name)?;
        let catalog = self.router.latest_catalog().await;
        Ok((catalog.group_named(name).cloned().ok_or_else(|| Error::group_not_found(name))?, catalog))
    }

    /// Deletes a group that has no members, with its offsets.
    pub async fn delete(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.admit(rules::DELETE_GROUP.on(name)).await?;
        let (group, _) = self.named(name).await?;
        self.router.metadata().propose(GroupCommand::Delete { group: group.id }.into()).await?;
        Ok(())
    }
}
