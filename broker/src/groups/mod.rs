//! Groups, for whichever front door asks.
//!
//! A broker keeps nothing of a group. It coordinates the members whose streams it has: it turns what they say into
//! commands, and tells them what the catalog says. So any broker can take a member over at any time.

mod attendance;
mod describe;
mod offsets;
mod redrive;
mod seek;

use std::sync::Arc;

use tidelog_metadata::{Catalog, Group, GroupCommand};
use tidelog_proto::{Error, Result, check_name};

pub(crate) use self::attendance::{Attendance, Seat};
pub(crate) use self::describe::{describe, describe_in, list, topics_read};
pub(crate) use self::offsets::{commit, limit_to_ends, starting_offsets};
pub(crate) use self::redrive::redrive;
pub(crate) use self::seek::seek;
use crate::admin::latest_catalog;
use crate::core::Core;

/// The group called `name`, and the catalog that it was found in.
async fn named(core: &Core, name: &str) -> Result<(Arc<Group>, Arc<Catalog>)> {
    check_name("group", name)?;
    let catalog = latest_catalog(core).await?;
    Ok((catalog.group_named(name).cloned().ok_or_else(|| Error::group_not_found(name))?, catalog))
}

pub(crate) async fn delete(core: &Core, name: &str) -> Result<()> {
    let (group, _) = named(core, name).await?;
    core.metadata()?.propose(GroupCommand::Delete { group: group.id }.into()).await?;
    Ok(())
}
