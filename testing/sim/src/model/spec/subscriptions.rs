//! What operators do to subscriptions.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use tidelog_proto::access::Right;
use tidelog_proto::subscription::{OnExhausted, Overflow};
use tidelog_proto::wire::v1;
use tidelog_proto::{ErrorCode, Offset, Position, SubscriptionChange, SubscriptionSettings};

use super::queue::Preview;
use super::{Act, Answer, Fate, Model, Queue, Stage, accepted, refuse_if, same};

impl Model {
    pub(crate) fn create_subscription(
        &mut self,
        v1::CreateSubscriptionRequest { topic, name, settings }: &v1::CreateSubscriptionRequest,
        answer: &Answer<v1::CreateSubscriptionResponse>,
    ) -> Result<()> {
        self.require_for_queue(Right::Admin, topic, name)?;
        let settings = self.vet(topic, name, SubscriptionSettings::new(topic, name), settings)?;
        let found = self.topic(topic)?.queues.get(name);
        refuse_if(found.is_some_and(|it| it.settings != settings || it.is_temporary), ErrorCode::Conflict)?;
        let is_new = found.is_none();
        if is_new {
            self.add_queue(topic, name, settings, false)?;
        }
        same("created", accepted(answer)?.created, is_new)
    }

    /// A stream with no credit, which stays open. Any consumer may do this.
    pub(crate) fn open_temporary(&mut self, open: &v1::Open, answer: &Answer<()>) -> Result<()> {
        let (topic, name) = (&open.topic, &open.subscription);
        self.require_for_queue(Right::Consume, topic, name)?;
        let mut defaults = SubscriptionSettings::new(topic, name);
        (defaults.from, defaults.on_exhausted) = (Position::Latest, OnExhausted::Drop);
        let settings = self.vet(topic, name, defaults, &open.temporary)?;
        if settings.has_dead_letters() && !self.topics.contains_key(&settings.dead_letter_topic) {
            self.require(Right::Admin, &settings.dead_letter_topic)?;
        }
        self.add_queue(topic, name, settings, true)?;
        accepted(answer).copied()
    }

    /// The streams of all temporary subscriptions have ended.
    pub(crate) fn close_temporaries(&mut self) {
        self.topics.values_mut().for_each(|topic| topic.queues.retain(|_, queue| !queue.is_temporary));
        self.drop_deleted_parts();
    }

    pub(super) fn add_queue(
        &mut self,
        topic: &str,
        name: &str,
        settings: SubscriptionSettings,
        is_temporary: bool,
    ) -> Result<()> {
        let mut queue = Queue::new(self.next_serial(), settings, is_temporary);
        for (partition, log) in self.topic(topic)?.numbered_logs() {
            queue.start_at((partition, log.resolve(queue.settings.from, None)?), log);
        }
        self.topic_mut(topic)?.queues.insert(name.to_owned(), queue);
        Ok(())
    }

    /// The settings after a change. A subscription acts for whoever sets it up, so it gets no further than they would.
    fn vet(
        &self,
        topic: &str,
        name: &str,
        before: SubscriptionSettings,
        change: &Option<v1::SubscriptionSettings>,
    ) -> Result<SubscriptionSettings> {
        self.topic(topic)?;
        let change = SubscriptionChange::try_from(change.clone().unwrap_or_default())?;
        let names_target = change.dead_letter_topic.is_some();
        let settings = before.with(topic, change)?;
        if names_target || settings.has_dead_letters() {
            self.require(Right::Produce, &settings.dead_letter_topic)?;
        }
        if settings.overflow == Overflow::Reject {
            self.require(Right::Admin, topic)?;
        }
        // Messages that expire into a ring of topics would go round for ever.
        let passes_on = |it: &SubscriptionSettings| !it.ttl.is_zero() && it.dead_letter_expired;
        let others =
            |at: &str, its_name: &str, other: &Queue| (at, its_name) != (topic, name) && passes_on(&other.settings);
        refuse_if(passes_on(&settings) && self.leads(&settings.dead_letter_topic, topic, others), ErrorCode::Conflict)?;
        Ok(settings)
    }

    /// Whether dead letters can get from one topic to another, through the subscriptions that `pass_on`.
    pub(super) fn leads(&self, from: &str, to: &str, pass_on: impl Fn(&str, &str, &Queue) -> bool) -> bool {
        let mut reached = vec![from];
        while let Some((.., queue)) = self.queues().find(|(topic, name, queue)| {
            let is_new = !reached.contains(&queue.settings.dead_letter_topic.as_str());
            reached.contains(&topic.as_str()) && is_new && pass_on(topic, name, queue)
        }) {
            reached.push(&queue.settings.dead_letter_topic);
        }
        reached.contains(&to)
    }

    pub(crate) fn update_subscription(
        &mut self,
        v1::UpdateSubscriptionRequest { topic, name, settings }: &v1::UpdateSubscriptionRequest,
        answer: &Answer<v1::UpdateSubscriptionResponse>,
    ) -> Result<()> {
        self.require_for_queue(Right::Admin, topic, name)?;
        let before = self.queue(topic, name)?.settings.clone();
        before.changed(topic, settings.clone().unwrap_or_default().try_into()?)?;
        let (after, queue) = (self.vet(topic, name, before, settings)?, self.queue(topic, name)?);
        let mut verdicts = queue.verdicts.clone();
        for (partition, log) in self.topic(topic)?.numbered_logs() {
            let waiting = log.waiting.iter().map(|(offset, it)| (offset, &it.entry));
            for (offset, entry) in log.entries.iter().chain(&log.passed).chain(waiting) {
                verdicts.entry((partition, *offset)).or_insert_with(|| queue.is_meant(entry));
            }
        }
        let queue = self.queue_mut(topic, name)?;
        (queue.settings, queue.verdicts) = (after, verdicts);
        accepted(answer).map(drop)
    }

    pub(crate) fn get_subscription(
        &mut self,
        v1::GetSubscriptionRequest { topic, name, with_workers }: &v1::GetSubscriptionRequest,
        answer: &Answer<v1::GetSubscriptionResponse>,
    ) -> Result<()> {
        self.require_for_queue(Right::Monitor, topic, name)?;
        let (queue, seen) = (self.queue(topic, name)?, accepted(answer)?.subscription.clone().unwrap_or_default());
        same("the settings", seen.settings, Some(queue.settings.clone().into()))?;
        let runs = seen.workers.iter().flat_map(|worker| &worker.runs);
        let mut held =
            Vec::from_iter(runs.flat_map(|run| (run.offset..).take(run.count as usize).map(|it| (run.partition, it))));
        held.sort_unstable();
        same("how many its workers hold", seen.workers.iter().map(|it| it.holds).sum(), held.len() as u64)?;
        same("what they hold", held, queue.places(|job| *with_workers && matches!(job.stage, Stage::InFlight { .. })))
    }

    pub(crate) fn list_subscriptions(
        &mut self,
        v1::ListSubscriptionsRequest { topic }: &v1::ListSubscriptionsRequest,
        answer: &Answer<v1::ListSubscriptionsResponse>,
    ) -> Result<()> {
        self.require(Right::Monitor, topic)?;
        let names = self.topic(topic)?.queues.keys();
        let visible = Vec::from_iter(names.filter(|name| self.require_for_queue(Right::Monitor, topic, name).is_ok()));
        same("the subscriptions", accepted(answer)?.subscriptions.iter().map(|it| &it.name).collect(), visible)
    }

    pub(crate) fn peek(&mut self, request: &v1::PeekRequest, answer: &Answer<v1::PeekResponse>) -> Result<()> {
        self.require_for_queue(Right::Consume, &request.topic, &request.subscription)?;
        let queue = self.queue(&request.topic, &request.subscription)?;
        if request.dead_letters {
            return self.peek_letters(queue, request, answer);
        }
        let (shown, peeked) =
            (queue.places(|job| !request.blocked || job.stage == Stage::Blocked), &accepted(answer)?.messages);
        same("how many are shown", peeked.len(), shown.len().min(request.max_messages as usize))?;
        let places = Vec::from_iter(peeked.iter().flat_map(|it| &it.message).map(|it| (it.partition, it.offset)));
        ensure!(places.iter().all(|place| shown.contains(place)), "it shows {places:?}, of {shown:?}");
        if request.blocked { Ok(()) } else { queue.check_order(&places, self.now) }
    }

    pub(crate) fn explain(&mut self, request: &v1::ExplainRequest, answer: &Answer<v1::ExplainResponse>) -> Result<()> {
        let v1::ExplainRequest { topic, subscription, partition, offset } = request;
        self.require_for_queue(Right::Monitor, topic, subscription)?;
        let (queue, log) = (self.queue(topic, subscription)?, self.topic(topic)?.log(*partition)?);
        let seen = accepted(answer)?.explanation.clone().unwrap_or_default();
        if let Some(waiting) = log.waiting.get(offset) {
            let name = waiting.part_of.as_ref().or(log.waiting[&log.end].part_of.as_ref());
            let due = ("waits_for_transaction", name.map(|name| &self.transactions[name].id));
            return same("the state", (&*seen.state, Some(&seen.transaction)), due);
        }
        // Which kind of offset it was need not be known once it has left the bookies.
        let is_forgotten = seen.state == "removed" && *offset < log.start.max(log.tiered_end);
        let state = match log.entries.get(offset) {
            _ if let Some(hidden) = log.hidden.get(offset).filter(|_| !is_forgotten) => hidden.state,
            _ if queue.jobs.contains_key(&(*partition, *offset)) => {
                return queue.check_explanation((*partition, *offset), &seen, self.now);
            }
            _ if *offset >= log.end => "unpublished",
            None => "removed",
            Some(entry) if !queue.was_meant((*partition, *offset), entry) => "filtered",
            Some(_) => return same("the state", (&*seen.state, seen.attempts_unknown), ("settled", true)),
        };
        same("the state", &*seen.state, state)
    }

    pub(crate) fn cancel(&mut self, request: &v1::CancelRequest, answer: &Answer<v1::CancelResponse>) -> Result<()> {
        self.require_for_queue(Right::Admin, &request.topic, &request.subscription)?;
        self.queue(&request.topic, &request.subscription)?;
        self.topic(&request.topic)?.log(request.partition)?;
        let queue = self.queue_mut(&request.topic, &request.subscription)?;
        let cancelled = queue.jobs.extract_if(.., |(partition, offset), job| {
            *partition == request.partition
                && request.offsets.contains(offset)
                && !job.is_in_flight()
                && !job.is_leaving()
        });
        let cancelled = cancelled.count() as u64;
        queue.totals.dropped += cancelled;
        same("cancelled", accepted(answer)?.cancelled, cancelled)
    }

    pub(crate) fn seek_subscription(
        &mut self,
        request: &v1::SeekSubscriptionRequest,
        answer: &Answer<v1::SeekSubscriptionResponse>,
    ) -> Result<()> {
        self.require_for_queue(Right::Admin, &request.topic, &request.subscription)?;
        let (before, topic) = (self.queue(&request.topic, &request.subscription)?, self.topic(&request.topic)?);
        let mut wanted =
            BTreeMap::from_iter(request.offsets.iter().map(|(it, at)| (*it, Position::Offset(Offset(*at)))));
        if let Some(to) = request.to.map(Position::try_from).transpose()? {
            wanted.extend((0..topic.settings.partitions).map(|partition| (partition, to)));
        }
        let resolve = |(partition, to)| {
            let (log, reader) = (topic.log(partition)?, Some(before.serial));
            let first = before.first_kept(partition, log);
            // A time that leads to the first message may be taken for one that lies before the start.
            let goes_back =
                answer.as_ref().is_ok_and(|seen| seen.offsets.get(&partition).is_some_and(|it| *it < log.start));
            Ok((
                partition,
                match to {
                    Position::Earliest => first,
                    Position::Offset(Offset(offset)) if (first..log.start).contains(&offset) => offset,
                    Position::Time(_)
                        if goes_back && log.is_same_position(log.start, log.resolve(to, reader)?, reader) =>
                    {
                        first
                    }
                    _ => log.resolve(to, reader)?,
                },
            ))
        };
        let (starts, mut after) = (wanted.into_iter().map(resolve).collect::<Result<Vec<_>>>()?, before.clone());

        let seen = accepted(answer)?;
        same("the partitions", Vec::from_iter(seen.offsets.keys()), starts.iter().map(|start| &start.0).collect())?;
        for (partition, offset) in starts {
            let log = topic.log(partition)?;
            ensure!(
                log.is_same_position(seen.offsets[&partition], offset, Some(before.serial)),
                "partition {partition} is to go to {offset}"
            );

            after.verdicts.retain(|place, _| place.0 != partition);
            after.start_at((partition, offset), log);
        }
        let only_in =
            |one: &Queue, other: &Queue| one.jobs.keys().filter(|it| !other.jobs.contains_key(it)).count() as u64;
        let (skipped, repeated) = (only_in(before, &after), only_in(&after, before));
        if request.dry_run {
            let is_excused = seen.repeated.is_none() && !before.settings.filter.is_empty();
            return same(
                "skipped and repeated",
                (seen.skipped, seen.repeated),
                (skipped, (!is_excused).then_some(repeated)),
            );
        }
        after.totals.purged += skipped;
        *self.queue_mut(&request.topic, &request.subscription)? = after;
        Ok(())
    }

    pub(crate) fn purge(
        &mut self,
        request: &v1::PurgeSubscriptionRequest,
        answer: &Answer<v1::PurgeSubscriptionResponse>,
    ) -> Result<()> {
        self.require_for_queue(Right::Admin, &request.topic, &request.subscription)?;
        let queue = self.queue_mut(&request.topic, &request.subscription)?;
        let act = if request.dead_letters { Act::PurgeLetters } else { Act::PurgeBacklog };
        let scope = queue.scope(act, &request.bound);
        same("purged", accepted(answer)?.purged, scope.count())?;
        if request.dry_run {
            queue.preview = Some(Preview { bound: accepted(answer)?.bound.clone(), ..scope });
        } else {
            queue.totals.purged += scope.count();
            queue.jobs.retain(|place, _| !scope.jobs.contains(place));
            queue.letters.retain(|place, _| !scope.letters.contains(place));
        }
        Ok(())
    }

    pub(crate) fn redrive(
        &mut self,
        request: &v1::RedriveSubscriptionRequest,
        answer: &Answer<v1::RedriveSubscriptionResponse>,
    ) -> Result<()> {
        self.require_for_queue(Right::Admin, &request.topic, &request.subscription)?;
        let scope = self.queue(&request.topic, &request.subscription)?.scope(Act::Redrive, &request.bound);
        let scope = self.choose(
            self.queue(&request.topic, &request.subscription)?,
            scope,
            &request.choice.clone().unwrap_or_default(),
        )?;
        let (now, queue) = (self.now, self.queue_mut(&request.topic, &request.subscription)?);
        same("redriven", accepted(answer)?.redriven, scope.count())?;
        if request.dry_run {
            queue.preview = Some(Preview { bound: accepted(answer)?.bound.clone(), ..scope });
            return Ok(());
        }
        for place in scope.jobs {
            (queue.job(place).stage, queue.job(place).attempts) = (Stage::Idle { due_at: now }, 0);
        }
        queue.letters.extend(scope.letters.into_iter().map(|place| (place, Fate::Returning)));
        Ok(())
    }
}

impl Queue {
    /// What an act applies to. Within a bound, that is no more than the preview has shown.
    pub(super) fn scope(&self, act: Act, bound: &str) -> Preview {
        let shown = self.preview.as_ref().filter(|_| !bound.is_empty());
        let (jobs, fate) = match act {
            Act::PurgeBacklog => (self.places(|_| true), Fate::Returning),
            Act::PurgeLetters => (self.places(|job| job.is_leaving()), Fate::Dead),
            Act::Redrive => (self.places(|job| job.stage == Stage::Blocked), Fate::Dead),
        };
        let letters = self.letters.iter().filter(|(_, its)| **its == fate);
        let letters = letters.map(|(place, _)| place.clone());
        Preview {
            act,
            bound: bound.to_owned(),
            jobs: jobs.into_iter().filter(|place| shown.is_none_or(|it| it.jobs.contains(place))).collect(),
            letters: letters.filter(|place| shown.is_none_or(|it| it.letters.contains(place))).collect(),
        }
    }
}

impl Preview {
    pub(super) fn count(&self) -> u64 {
        (self.jobs.len() + self.letters.len()) as u64
    }
}
