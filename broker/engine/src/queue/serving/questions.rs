//! Answers what is asked of single queues.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use tidelog_proto::units::duration_within;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::queue::v1::{self as wire, Clearing};
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{Error, Offset, Result, duration_from_wire, duration_to_wire, limits};
use tokio::time::{Instant, timeout, timeout_at};

use super::{clearing, visibility_from_wire};
use crate::offset_set::{decode, encode};
use crate::queue::hosts::Hosted;
use crate::queue::live::Live;
use crate::queue::machine::{Direction, Queue, Taker, Verdict};
use crate::queue::owners::current_for;
use crate::queue::reader::{Keep, Sieve};
use crate::queue::sleeping::only_looks;
use crate::queue::{Queues, worker_from_wire, worker_to_wire};
use crate::timing;

/// How long counts wait for messages to be read, before they say that they are still scanning.
const COUNT_PATIENCE: Duration = Duration::from_millis(500);

/// Each partition's part of a peek stays under this, or holds a single message.
const PEEK_BYTES: usize = 1 << 20;

impl Queues {
    pub(crate) fn answer(&self, request: wire::AskRequest) -> BoxFuture<'_, Result<wire::AskResponse>> {
        Box::pin(async move {
            let (key, catalog) = self.catalog_for(request.target).await?;
            let subscription = current_for(&catalog, key, request.questions.values().flat_map(|it| &it.question))?;
            let (topic, deadline) = (catalog.kept_topic(subscription.key.0), Instant::now() + timing::QUEUE_PATIENCE);
            let asked = request.questions.into_iter().filter_map(|(number, question)| {
                Some((number, *topic?.partitions.get(number as usize)?, question.question?))
            });
            let (asked, id): (Vec<_>, _) = (asked.collect(), subscription.key.1);
            // A queue that is awake proves by a write that its partition has not moved. For those that sleep, this does.
            let is_unproven = |(_, partition, question): &(_, _, Question)| {
                !only_looks(question)
                    && matches!(self.hosted(*partition), Some(Hosted::Asleep(it)) if it.answer(id, question).is_some())
            };
            let is_proven = asked.iter().any(is_unproven)
                && matches!(timeout(timing::ENDS_CHECK_PATIENCE, self.router.metadata().sync()).await, Ok(Ok(_)));
            let (mut answered, mut hosted) = (BTreeMap::new(), Vec::new());
            for (number, partition, question) in asked {
                let host = match self.hosted(partition) {
                    Some(Hosted::Awake(host)) if only_looks(&question) => Some(host),
                    Some(Hosted::Asleep(asleep)) => {
                        let answer = asleep.answer(id, &question).filter(|_| is_proven || only_looks(&question));
                        answer.map_or_else(|| self.host(partition), |answer| answered.insert(number, answer).and(None))
                    }
                    _ => self.host(partition),
                };
                hosted.extend(host.map(|host| (number, host, question)));
            }
            let answers = hosted.into_iter().map(async |(number, host, question)| {
                let Ok(live) = timeout_at(deadline, host.queue(id)).await else { return Ok(None) };
                match async { respond(&*live?, question, deadline).await }.await {
                    Ok(answer) => Ok(Some((number, answer))),
                    Err(error) if error.code.is_transient() => Ok(None),
                    Err(error) => Err(error),
                }
            });
            for answer in join_all(answers.collect::<Vec<_>>()).await {
                answered.extend(answer?);
            }
            Ok(wire::AskResponse { answers: answered })
        })
    }
}

/// What a settlement says, if it is valid.
pub(crate) fn verdict_of(settlement: &v1::Settlement) -> Result<Verdict> {
    let duration = |name, range| {
        settlement.duration.map(|wire| duration_within(name, duration_from_wire(name, wire)?, range)).transpose()
    };
    let reason = &settlement.reason[..settlement.reason.floor_char_boundary(limits::REASON_BYTES)];
    let note = (!reason.is_empty()).then(|| Arc::from(reason));
    if settlement.even_if_late
        && (settlement.cumulative || !matches!(settlement.action(), Action::Ack | Action::Extend))
    {
        return Err(Error::invalid("only a plain ack or an extension can count `even_if_late`"));
    }
    Ok(match settlement.action() {
        Action::Ack => Verdict::Ack { is_cumulative: settlement.cumulative },
        _ if settlement.cumulative => return Err(Error::invalid("only an ack can be `cumulative`")),
        Action::Nack => Verdict::Nack { delay: duration("delay", Duration::ZERO..=limits::DELAY)?, note },
        Action::Reject => Verdict::Reject { note },
        Action::Extend => {
            Verdict::Extend { by: duration("visibility_timeout", Duration::ZERO..=*limits::VISIBILITY_TIMEOUT.end())? }
        }
        Action::Release => Verdict::Release,
        Action::Unspecified => {
            return Err(Error::invalid("`action` is missing, or of a kind that this release does not know"));
        }
    })
}

async fn respond(live: &Live, question: Question, deadline: Instant) -> Result<wire::Answer> {
    let (mut answer, whole) =
        (wire::Answer::default(), |what: Clearing| wire::Clear { what: what.into(), ..Default::default() });
    match question {
        Question::Settle(settle) => {
            live.until(deadline, |queue| queue.knows_pipelines()).await?;
            answer.stale = self::settle(live, settle)?;
        }
        Question::Pledge(wire::Pledge { transaction, offsets, tokens, dry_run }) => {
            let (id, deliveries) =
                (transaction.unwrap_or_default().into(), Vec::from_iter(offsets.into_iter().zip(tokens)));
            answer.stale = live.change(|queue, it| match dry_run {
                true => queue.stale_for(id, &deliveries),
                false => queue.handle_pledge(id, &deliveries, it.now),
            })?;
        }
        Question::Conclude(conclude) => {
            let id = conclude.transaction.unwrap_or_default().into();
            live.change(|queue, it| queue.handle_conclusion(id, conclude.conclusion(), it.now))?;
        }
        Question::Repeat(wire::Repeat { token, visibility_timeout_ms }) => {
            let taker =
                Taker { token, visibility_timeout: visibility_from_wire(visibility_timeout_ms), ..Taker::default() };
            answer.repeated_deliveries = live.repeat(taker).await?;
            if answer.repeated_deliveries.is_empty() {
                return Ok(answer);
            }
        }
        Question::DropWorker(worker) => {
            live.change(|queue, it| queue.handle_worker_gone(worker_from_wire(worker), it.now))?
        }
        Question::Undo(token) => live.change(|queue, it| queue.handle_undo(token, it.now))?,
        Question::Cancel(wire::Offsets { offsets }) => {
            answer.affected = live.change(|queue, it| queue.handle_cancel(&offsets.into_iter().collect(), it.now))?;
        }
        Question::Shed(wire::Shed { generation, offsets }) => {
            let offsets = decode(&offsets)?;
            answer.affected = live.change(|queue, it| queue.handle_shed(generation, &offsets, it.now))?;
        }
        Question::Clear(clear) => return clearing::clear(live, clear, deadline).await,
        Question::Redrive(_) => return clearing::clear(live, whole(Clearing::Redrive), deadline).await,
        Question::PurgeDeadLetters(_) => {
            return clearing::clear(live, whole(Clearing::PurgeDeadLetters), deadline).await;
        }
        Question::AnnounceRedrive(_) => {
            live.progress.handle_announcement();
            return Ok(answer);
        }
        Question::EraDone(_) => return Ok(wire::Answer { era: live.era_done()?, ..answer }),
        Question::Spent(_) => return clearing::spent(live).await,
        Question::ListLetters(wish) => return clearing::list(live, wish, deadline).await,
        Question::Holdings(_) => {
            let holdings = live.look(|queue, _| queue.holdings())?.into_iter();
            let holding = |(worker, held): (Option<_>, _)| wire::Holding {
                worker: worker.map(worker_to_wire),
                offsets: encode(&held),
            };
            return Ok(wire::Answer { holdings: holdings.map(holding).collect(), ..answer });
        }
        Question::PreviewSeek(offset) => return clearing::preview_seek(live, offset, deadline).await,
        Question::Oldest(most) => return Ok(wire::Answer { oldest: Some(live.oldest(most).await?), ..answer }),
        Question::CountBefore(end) => {
            return Ok(wire::Answer { affected: live.look(|queue, _| queue.live_before(end))?, ..answer });
        }
        Question::Count(_) => return count(live, false).await,
        Question::Describe(_) => return count(live, true).await,
        Question::Peek(most) => return peek(live, |queue| queue.upcoming(most as usize)).await,
        Question::PeekBlocked(most) => return peek(live, |queue| queue.blocked().take(most as usize).collect()).await,
        Question::Explain(offset) => return explain(live, offset, deadline).await,
        Question::Holdovers(partitions) => return holdovers(live, partitions).await,
    }
    // A deposed owner would call receipts stale that its successor has given out, so even "nothing changed" is written.
    live.stored(true).await.map(|()| answer)
}

fn settle(live: &Live, settle: wire::Settle) -> Result<Vec<u32>> {
    let settlement = settle.settlement.unwrap_or_default();
    let verdict = verdict_of(&settlement)?;
    let mut deliveries: Vec<_> = settle.offsets.into_iter().zip(settle.tokens).collect();
    live.change(|queue, it| {
        if settlement.even_if_late {
            queue.reclaim(&mut deliveries, it.now);
        }
        let mut stale = queue.handle_verdict(&verdict, &deliveries, it.now);
        if matches!(verdict, Verdict::Ack { .. }) && (settle.is_repeat || it.subscription.settings.at_most_once) {
            stale.retain(|place| !queue.has_acked(deliveries[*place as usize]));
        }
        stale
    })
}

async fn count(live: &Live, tells_keys_apart: bool) -> Result<wire::Answer> {
    let (end, deadline) = (live.look(|queue, _| queue.taken_in())?, Instant::now() + COUNT_PATIENCE);
    let is_informed = |queue: &mut Queue| {
        queue.is_sorted_to(end) && !queue.must_search() && (!tells_keys_apart || queue.line_up(end))
    };
    live.until(deadline, is_informed).await?;
    drop(timeout_at(deadline, live.stored_once()).await);
    live.forget_gone_letters()?;
    let checked = timeout_at(deadline + COUNT_PATIENCE, Box::pin(live.forget_compacted_letters())).await;
    let (mut counts, floor, stuck_reason) = live.look(|queue, _| {
        let hindrance = queue.hindrance(Direction::Out).or(queue.hindrance(Direction::Back));
        (queue.counts(), queue.floor(), hindrance.unwrap_or_default().to_owned())
    })?;
    counts.scanning |= !matches!(checked, Ok(Ok(())));
    if counts.backlog > 0
        && let Ok(Ok(Some(since))) =
            timeout_at(deadline + COUNT_PATIENCE, live.host.partition.stored_at(floor.offset)).await
    {
        counts.oldest_age = Some(duration_to_wire(live.host.router.now().since(since)));
    }
    Ok(wire::Answer {
        counts: Some(counts),
        floor: floor.offset.0,
        acked_per_second: live.acked_per_second(),
        stuck_reason,
        oldest_dead_letter: Some(0),
        ..wire::Answer::default()
    })
}

async fn peek(live: &Live, choose: impl FnOnce(&Queue) -> Vec<u64>) -> Result<wire::Answer> {
    let (end, deadline) = (live.look(|queue, _| queue.taken_in())?, Instant::now() + COUNT_PATIENCE);
    live.until(deadline, |queue| queue.is_sorted_to(end) && queue.line_up(end)).await?;
    let offsets = live.look(|queue, _| choose(queue))?;
    live.until(deadline, |queue| offsets.iter().max().is_none_or(|last| queue.look_through(*last))).await?;
    let read = live.audience()?.messages(&live.host, &offsets, PEEK_BYTES, true, Keep::Messages).await?;
    let peeked = live.look(|queue, _| {
        let explained = read.messages.into_iter().zip(read.facts);
        explained
            .map(|(stored, facts)| v1::Peeked {
                message: Some(stored.into()),
                explanation: Some(queue.explain(facts)),
                ..Default::default()
            })
            .collect()
    })?;
    Ok(wire::Answer { peeked, ..wire::Answer::default() })
}

async fn explain(live: &Live, offset: u64, deadline: Instant) -> Result<wire::Answer> {
    let plain = |state: &str, text: &str| v1::Explanation {
        state: state.to_owned(),
        text: text.to_owned(),
        attempts_unknown: state == "removed",
        ..Default::default()
    };
    let (partition, end) = (&live.host.partition, live.host.partition.end().await?);
    let explanation = if let Some(hidden) = partition.explain_hidden(Offset(offset)).await? {
        hidden
    } else if Offset(offset) >= end {
        plain("unpublished", "the partition has no message at this offset yet")
    } else {
        live.until(deadline, |queue| queue.look_through(offset)).await?;
        let mut audience = live.audience()?;
        if live.look(|queue, _| queue.is_settled(offset))? {
            audience.sieve = Sieve::OfItsTime { partition: live.host.slot.0, passed_before: 0 };
        }
        let read = audience.facts(&live.host, &[offset]).await?;
        let is_passed = live.look(|queue, it| {
            queue.is_settled(offset) && it.catalog.partition(live.host.slot.0).is_some_and(|it| offset < it.start.0)
        })?;
        match read.facts.first().filter(|_| !is_passed) {
            Some(facts) => live.look(|queue, _| queue.explain(*facts))?,
            None if read.others > 0 && !is_passed => {
                plain("filtered", "it does not pass the filter, or was redriven to another subscription")
            }
            None if is_passed => plain("removed", "it is no longer kept, whether or not it was settled first"),
            None if partition.with_marks(|_, _, it| it.forgotten().contains(&Offset(offset))) == Some(true) => {
                plain("removed", "it is a transaction's marker, was aborted, or has been removed")
            }
            None => plain("removed", "retention, compaction or a loss has removed it"),
        }
    };
    Ok(wire::Answer {
        peeked: vec![v1::Peeked { explanation: Some(explanation), ..Default::default() }],
        ..wire::Answer::default()
    })
}

async fn holdovers(live: &Live, partitions: u32) -> Result<wire::Answer> {
    let keys = live.change(|queue, it| {
        match it.topic.growths.iter().find(|growth| growth.ends.len() == partitions as usize) {
            Some(growth) => queue.holdovers(growth.boundary(live.host.place.1).0),
            // Either this broker has not heard of the growth's end yet, or nothing from before it is kept.
            None => it.topic.has_grown_beyond(partitions).then(Vec::new),
        }
    })?;
    // A key must not move on for a settlement that a take-over could undo.
    live.stored(false).await?;
    Ok(wire::Answer { holdovers: keys.map(|keys| wire::Keys { keys }), ..wire::Answer::default() })
}
