//! Ends mirrors, so that applications can move to them.

use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tidelog_client::{Client, mirroring};
use tidelog_proto::{Error, ErrorCode, Result};
use tokio::time::{Instant, sleep, sleep_until};

use crate::copier::Copier;
use crate::groups::{Ends, Groups};
use crate::source::{Bounds, Commits};
use crate::{COPIES_AT_ONCE, Mirror, Selection};

/// The source must take no message for so long.
const QUIET_TIME: Duration = Duration::from_secs(2);

/// How long the last messages are tried while either side fails.
const PATIENCE: Duration = Duration::from_secs(30);

/// What a cut-over has done.
#[derive(Debug, Default, Serialize)]
pub struct CutOver {
    /// The topics that take publishes now, and did not before.
    pub topics: Vec<String>,
    /// The groups that go on at the offsets which they had at the source.
    pub groups: Vec<String>,
    /// Those that had moved already, and keep their own.
    pub groups_left_alone: Vec<String>,
}

fn refusal(why: String) -> Error {
    Error::new(ErrorCode::Conflict, format!("{why}; nothing has been cut over"))
}

impl Mirror {
    /// Copies the last messages and offsets, and then has the copies take publishes. It refuses while the source is in use.
    pub async fn cut_over(&self) -> Result<CutOver> {
        if let Some(topic) = self.orphans().await?.first() {
            return Err(refusal(format!(
                "the source no longer has the topic that {topic:?} is a copy of; cut that over with --source-is-lost, or delete it"
            )));
        }
        let opening = stream::iter(self.selected().await?).map(async |topic| Copier::open(self, &topic).await);
        let copiers: Vec<_> = opening.buffered(COPIES_AT_ONCE).try_filter_map(async |it| Ok(it)).try_collect().await?;
        let (quiet_until, bounds) = (Instant::now() + QUIET_TIME, bounds_of(&copiers).await?);
        for (copier, bounds) in copiers.iter().zip(&bounds) {
            if let Some(number) = bounds.iter().position(|it| it.held_back > 0) {
                return Err(refusal(format!(
                    "partition {number} of topic {:?} has an open transaction",
                    copier.source.name
                )));
            }
        }
        self.idle_groups(&copiers).await?;
        try_join_all(copiers.iter().zip(&bounds).map(|(copier, bounds)| finish(copier, bounds))).await?;
        for (copier, bounds) in copiers.iter().zip(&bounds) {
            self.check_set_aside(copier, bounds).await?;
        }
        sleep_until(quiet_until).await;

        let (commits, ends) = (
            self.idle_groups(&copiers).await?,
            Ends::from_iter(copiers.iter().map(|it| (it.source.name.clone(), it.ends()))),
        );
        if let Some(topic) = first_changed(&copiers, &bounds).await? {
            return Err(refusal(format!(
                "topic {topic:?} is still being published to at the source; stop its producers"
            )));
        }
        let groups_left_alone = Groups::default().copy(self, &commits, &ends).await?;
        for copier in &copiers {
            mirroring::end(&self.target, &copier.name).await?;
        }
        if let Some(topic) = first_changed(&copiers, &bounds).await? {
            let why = format!(
                "the topics are cut over, but {topic:?} has been published to at the source meanwhile, and its copy lacks that"
            );
            return Err(Error::new(ErrorCode::MessagesMissed, why));
        }
        let groups =
            commits.into_iter().map(|it| it.group).filter(|group| !groups_left_alone.contains(group)).collect();
        Ok(CutOver { topics: copiers.into_iter().map(|copier| copier.name).collect(), groups, groups_left_alone })
    }

    /// A delayed message that has outlasted its place in the source's log can no longer be copied.
    async fn check_set_aside(&self, copier: &Copier<'_>, bounds: &[Bounds]) -> Result<()> {
        for (number, oldest) in (0..).zip(bounds).filter_map(|(number, it)| Some((number, it.set_aside_from?))) {
            let give_up_at = Instant::now() + PATIENCE;
            let has_it = loop {
                match copier.has(number, oldest).await {
                    // A partition that has just skipped offsets is being taken over anew.
                    Err(error) if error.code.is_transient() && Instant::now() < give_up_at => {
                        sleep(PATIENCE / 300).await
                    }
                    outcome => break outcome?,
                }
            };
            if !has_it {
                return Err(refusal(format!(
                    "partition {number} of topic {:?} keeps delayed messages from offset {oldest} on that its copy lacks; wait until they are settled, or cancel them",
                    copier.source.name
                )));
            }
        }
        Ok(())
    }

    /// The groups of these topics, if none of them has members at the source.
    async fn idle_groups(&self, copiers: &[Copier<'_>]) -> Result<Vec<Commits>> {
        let commits = self.source.commits(&|topic| copiers.iter().any(|copier| copier.source.name == topic)).await?;
        match commits.iter().find(|it| it.has_members) {
            Some(Commits { group, .. }) => {
                Err(refusal(format!("group {group:?} still has members at the source; stop them")))
            }
            None => Ok(commits),
        }
    }
}

async fn bounds_of(copiers: &[Copier<'_>]) -> Result<Vec<Vec<Bounds>>> {
    stream::iter(copiers).map(|copier| copier.source.all_bounds()).buffered(COPIES_AT_ONCE).try_collect().await
}

/// A topic that has got further at the source since it had these bounds.
async fn first_changed<'a>(copiers: &'a [Copier<'_>], earlier: &[Vec<Bounds>]) -> Result<Option<&'a str>> {
    let ends = |all: &[Bounds]| Vec::from_iter(all.iter().map(|it| (it.end, it.held_back)));
    let changed = bounds_of(copiers).await?.iter().zip(earlier).position(|(now, earlier)| ends(now) != ends(earlier));
    Ok(changed.map(|place| copiers[place].source.name.as_str()))
}

/// Leaves each partition of the copy with the end that it has at the source.
async fn finish(copier: &Copier<'_>, bounds: &[Bounds]) -> Result<()> {
    let (mut give_up_at, mut reached) = (Instant::now() + PATIENCE, copier.ends());
    loop {
        let error = match copier.catch_up(bounds).await {
            Ok(()) => break,
            Err(error) => error,
        };
        if std::mem::replace(&mut reached, copier.ends()) != reached {
            give_up_at = Instant::now() + PATIENCE;
        }
        // A running mirror may have got ahead of this one.
        if !(error.code.is_transient() || error.code == ErrorCode::OutOfOrderSequence) || Instant::now() >= give_up_at {
            return Err(error.within(format_args!("topic {:?}", copier.name)));
        }
        sleep(PATIENCE / 300).await;
        copier.look_again().await?;
    }
    match copier.ends().iter().zip(bounds).position(|(end, bounds)| *end != bounds.end) {
        Some(number) => Err(refusal(format!(
            "partition {number} of topic {:?} has got beyond the end that the source has told: it is still being published to, or has lost messages",
            copier.name
        ))),
        None => Ok(()),
    }
}

/// Has the copies take publishes as they are, because their source is lost.
pub async fn fail_over(target: &Client, selection: &Selection) -> Result<CutOver> {
    let all = target.topics().await?;
    let copies = all.iter().filter_map(|topic| Some((topic, topic.name.strip_prefix(&selection.prefix)?)));
    let copies = copies.filter(|(_, original)| selection.has(original));
    selection.check_found(copies.clone().map(|(_, original)| original), "there is no copy of topic")?;
    let topics =
        Vec::from_iter(copies.filter(|(topic, _)| !topic.mirror_of.is_empty()).map(|(topic, _)| topic.name.clone()));
    for topic in &topics {
        mirroring::end(target, topic).await?;
    }
    Ok(CutOver { topics, ..CutOver::default() })
}
