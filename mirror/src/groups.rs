//! Copies groups' offsets.
//!
//! An offset means the same on both sides, and is only held to what has been copied. A group may have moved over already,
//! so one that has members there is left alone, and an offset goes back only if it is still as this mirror has set it.

use std::collections::BTreeMap;

use tidelog_client::mirroring;
use tidelog_proto::{ErrorCode, Offset, Result};

use crate::Mirror;
use crate::source::{Commits, commits_of};

/// The end of each partition's copy, by the topic's name at the source.
pub(crate) type Ends = BTreeMap<String, Vec<Offset>>;

/// What has been settled for each topic and partition, and whether that is what the copy has.
type Settled = BTreeMap<(String, u32), (Offset, bool)>;

/// By group.
#[derive(Default)]
pub(crate) struct Groups(BTreeMap<String, Settled>);

impl Groups {
    /// Returns the groups that are further in a copy than at the source, or have members there.
    pub(crate) async fn copy(&mut self, mirror: &Mirror, all: &[Commits], ends: &Ends) -> Result<Vec<String>> {
        let (mut known, mut moved, mut failure) = (std::mem::take(&mut self.0), Vec::new(), None);
        for commits in all {
            let settled =
                self.0.entry(commits.group.clone()).or_insert(known.remove(&commits.group).unwrap_or_default());
            // One group's failure keeps no other from being copied.
            if let Err(error) = copy_group(mirror, commits, ends, settled).await {
                failure.get_or_insert(error.within(format_args!("group {:?}", commits.group)));
            }
            moved.extend(settled.values().any(|(_, is_set)| !is_set).then(|| commits.group.clone()));
        }
        failure.map_or(Ok(moved), Err)
    }
}

async fn copy_group(
    mirror: &Mirror,
    Commits { group, offsets, .. }: &Commits,
    ends: &Ends,
    settled: &mut Settled,
) -> Result<()> {
    for (topic, offsets) in offsets {
        let (name, Some(ends)) = (mirror.selection.copy_of(topic), ends.get(topic)) else { continue };
        let last = |number: u32| settled.get(&(topic.clone(), number)).copied();
        let wanted =
            offsets.iter().filter_map(|(number, offset)| Some((*number, *offset.min(ends.get(*number as usize)?))));
        let changed =
            Vec::from_iter(wanted.filter(|(number, offset)| last(*number).is_none_or(|(last, _)| last != *offset)));
        if changed.is_empty() {
            continue;
        }
        let present =
            commits_of(&mirror.target, group).await?.and_then(|mut it| it.offsets.remove(&name)).unwrap_or_default();
        let may_set = |(number, offset): &(u32, Offset)| {
            present.get(number).is_none_or(|present| present <= offset || last(*number) == Some((*present, true)))
        };
        let (mut set, mut left): (Vec<_>, Vec<_>) = changed.into_iter().partition(may_set);
        // After a cut-over, the source's groups no longer count.
        if !set.is_empty() && mirroring::is_mirror(&mirror.target, &name).await? {
            match mirror.target.commit_offsets(group, &name, set.clone()).await {
                Err(error) if error.code == ErrorCode::Conflict => left.append(&mut set),
                committed => committed?,
            }
        }
        for (offsets, is_set) in [(set, true), (left, false)] {
            settled.extend(offsets.into_iter().map(|(number, offset)| ((topic.clone(), number), (offset, is_set))));
        }
    }
    Ok(())
}
