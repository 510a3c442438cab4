//! Writes the records of share groups, and keeps them bounded.

use std::sync::Arc;

use tidelog_proto::{Release, check_group_name, limits};

use super::conflict;
use crate::{Catalog, Change, KafkaEdit, Refusal, ShareEdit, ShareGroup};

const SHARE_GROUPS: usize = 100_000;

/// The names and values of one group's settings.
const SETTINGS_BYTES: usize = 2 << 10;

pub(super) fn edit(
    draft: &mut Catalog,
    name: String,
    (exists, ShareEdit { added, created, dropped }): (Option<bool>, ShareEdit),
    settings: KafkaEdit,
) -> Result<(), Refusal> {
    check_group_name(&name)?;
    if draft.format() < Release::FORMAT_2 {
        return Err(conflict("share groups have to wait until every node has been upgraded".to_owned()));
    }
    let known = draft.share_group(&name).cloned();
    let mut group = known.as_deref().cloned().unwrap_or_default();
    group.exists = exists.unwrap_or(group.exists);
    for (keys, new) in [(&mut group.subscriptions, added), (&mut group.created, created)] {
        keys.extend(new);
        keys.retain(|key| group.exists && !dropped.contains(key) && draft.subscription(*key).is_some());
        keys.sort_unstable();
        keys.dedup();
    }
    group.settings.retain(|name, _| !settings.removed.contains(name));
    group.settings.extend(settings.set);

    if group.subscriptions.len() > limits::MEMBER_TOPICS {
        return Err(conflict(format!("a share group reads at most {} topics", limits::MEMBER_TOPICS)));
    }
    if group.settings.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > SETTINGS_BYTES {
        return Err(conflict(format!("a share group's settings have at most {SETTINGS_BYTES} bytes")));
    }
    let group = (group != ShareGroup::default()).then(|| Arc::new(group));
    if known.is_none() && group.is_some() && draft.share_groups().len() >= SHARE_GROUPS {
        return Err(conflict(format!("a cluster has at most {SHARE_GROUPS} share groups; delete one first")));
    }
    if group != known {
        draft.apply(Change::ShareGroup(name, group));
    }
    Ok(())
}
