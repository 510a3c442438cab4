//! Tells metadata how far a queue has come: its floor, and what it has deferred.

use std::convert::Infallible;
use std::time::Duration;

use tidelog_metadata::{Deferral, SubscriptionCommand};
use tidelog_proto::{LogKind, Offset, Release, Result};
use tokio::time::{Instant, sleep};

use super::live::{Live, Moment};
use super::machine::Queue;

/// Metadata is told this often while retention waits for it, and otherwise that often.
const GAPS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

/// A message that is due sooner holds retention back as any other does, which costs less than to set it aside.
const LONG_DELAY: Duration = Duration::from_secs(600);

impl Live {
    pub(super) async fn tell_floor(&self) -> Result<Infallible> {
        let mut told_at = Instant::now();
        loop {
            let may_have_news = |queue: &mut Queue, it: &Moment<'_>| {
                let has_risen = queue.floor().offset > it.catalog.floor(self.host.slot.0, self.key.1).offset;
                let known = self.known_deferral(it);
                (has_risen || ((known.is_some() || can_defer(it)) && queue.may_defer(known))).then_some(())
            };
            self.chore(may_have_news).await?;
            let (commands, is_awaited) = self.look(|queue, it| self.news(queue, it))?;
            if !commands.is_empty() && (is_awaited || told_at.elapsed() >= GAPS.1) {
                self.stored(false).await?;
                for command in commands {
                    drop(self.host.router.metadata().propose(command.into()).await);
                }
                told_at = Instant::now();
            }
            sleep(GAPS.0).await;
        }
    }

    /// What metadata does not know yet, and whether that frees anything.
    fn news(&self, queue: &Queue, it: &Moment<'_>) -> (Vec<SubscriptionCommand>, bool) {
        let (partition, subscription, floor) = (self.host.slot.0, self.key.1, queue.floor());
        let (known, known_floor) = (self.known_deferral(it), it.catalog.floor(partition, subscription));
        let distant = can_defer(it).then(|| it.now.plus(LONG_DELAY));
        let deferral = if known.is_some() || queue.may_defer(None) { queue.deferral(known, distant) } else { None };

        let (was_at, is_at) =
            (it.catalog.passed(partition, subscription), deferral.as_ref().map_or(floor.offset, |it| it.end));
        let next = it.catalog.first_sealed(partition, LogKind::Messages, |seal| seal.next_offset > was_at);
        let frees_segment = next.and_then(|segment| segment.seal).is_some_and(|seal| seal.next_offset <= is_at);
        let is_still_deferred = |offset| deferral.iter().flat_map(|now| &now.offsets).any(|it| it.contains(&offset));
        let mut edges = known.iter().flat_map(|known| &known.offsets).flat_map(|it| [it.start, Offset(it.end.0 - 1)]);
        let frees_deferred = !edges.all(is_still_deferred) || (known.is_some() && deferral.is_none());

        let mut commands = Vec::new();
        if floor.offset > known_floor.offset || (known.is_some() && deferral.is_none()) {
            commands.push(SubscriptionCommand::RaiseFloor { partition, subscription, floor });
        }
        if let Some(deferral) = deferral.filter(|now| Some(now) != known) {
            let generation = floor.generation;
            commands.push(SubscriptionCommand::Defer { partition, subscription, generation, deferral });
        }
        (commands, frees_segment || frees_deferred || it.topic.settings.drop_settled)
    }

    fn known_deferral<'a>(&self, it: &Moment<'a>) -> Option<&'a Deferral> {
        it.catalog.partition(self.host.slot.0)?.upkeep.deferrals.get(&self.key.1)
    }
}

/// Messages are set aside in the store, and only from retention that would otherwise wait.
fn can_defer(Moment { catalog, topic, subscription, .. }: &Moment<'_>) -> bool {
    let is_held_up = topic.settings.age_limit().is_some() || topic.settings.drop_settled;
    let has_store = !catalog.store().url.is_empty() && catalog.format() >= Release::FORMAT_2;
    is_held_up && has_store && subscription.settings.holds_retention && !topic.settings.compact
}
