//! Answers the questions that do away with messages, or ask what would be.

use tidelog_proto::wire::queue::v1::{self as wire, Clearing};
use tidelog_proto::{Error, Result, TopicId};
use tokio::time::{Instant, timeout_at};

use crate::offset_set::{self, OffsetSet, decode, encode};
use crate::queue::live::Live;
use crate::queue::machine::{Direction, Queue, Reach};
use crate::queue::reader::{Audience, Keep, Sieve};

/// Settled messages are read this many at a time.
const READ_MESSAGES: usize = 4_096;

/// Blocked messages are read this much at a time.
const READ_BYTES: usize = 4 << 20;

pub(super) async fn clear(live: &Live, clear: wire::Clear, deadline: Instant) -> Result<wire::Answer> {
    let (what, within) = (clear.what(), clear.reach.map(reach_from_wire).transpose()?);
    take_stock(live, what, deadline).await?;
    if clear.dry_run {
        let (affected, reach) = live.look(|queue, _| queue.preview(what, within.as_ref()))?;
        // An owner that has been replaced without knowing it would leave out what its successor has stored.
        live.stored(true).await?;
        return Ok(wire::Answer {
            affected,
            reach: (affected > 0).then(|| reach_to_wire(reach)),
            ..Default::default()
        });
    }
    let affected = live.change(|queue, it| {
        if what == Clearing::Redrive {
            live.progress.handle_redrive();
        }
        queue.handle_clear(what, within.as_ref(), it.now)
    })?;
    // Once the change is stored, this answer must go out even if the partition moves: a repeat would count nothing.
    live.stored(true).await?;
    if what == Clearing::Redrive {
        let is_over = |it: &mut Queue| it.moving(Direction::Back) == 0 || it.hindrance(Direction::Back).is_some();
        drop(live.until(deadline, is_over).await);
    }
    Ok(wire::Answer { affected, ..Default::default() })
}

/// Exactly what a redrive would apply to.
pub(super) async fn list(live: &Live, wish: wire::ListLetters, deadline: Instant) -> Result<wire::Answer> {
    let within = wish.reach.map(reach_from_wire).transpose()?;
    take_stock(live, Clearing::Redrive, deadline).await?;
    let mut reach = live.look(|queue, _| queue.list_redrive(within.as_ref()))?;
    if wish.key.is_some() {
        let blocked = Vec::from_iter(std::mem::take(&mut reach.messages));
        let mut rest = &blocked[..];
        while !rest.is_empty() {
            let read = live.audience()?.messages(&live.host, rest, READ_BYTES, true, Keep::Messages).await?;
            reach.messages.extend(read.messages.iter().filter(|it| it.message.key == wish.key).map(|it| it.offset.0));
            rest = &rest[read.count..];
        }
    }
    Ok(wire::Answer { reach: Some(reach_to_wire(reach)), ..Default::default() })
}

/// Waits until the queue knows what it has to clear.
async fn take_stock(live: &Live, what: Clearing, deadline: Instant) -> Result<()> {
    let end = live.look(|queue, _| queue.taken_in())?;
    // What has not been read may be meant for others, and would count.
    let is_informed = |queue: &mut Queue| match what {
        Clearing::PurgeBacklog => queue.is_sorted_to(end),
        _ => !queue.must_search(),
    };
    live.until(deadline, is_informed).await?;
    if what != Clearing::PurgeBacklog && live.look(|queue, _| queue.must_search())? {
        return Err(Error::unavailable("the dead letters are being searched for; try again"));
    }
    live.forget_gone_letters()?;
    if what != Clearing::PurgeBacklog {
        Box::pin(live.forget_compacted_letters()).await?;
    }
    Ok(())
}

pub(super) async fn spent(live: &Live) -> Result<wire::Answer> {
    live.forget_gone_letters()?;
    let spent = live.look(|queue, _| {
        let all = queue.spent_letters();
        all.map(|((topic, partition), it)| wire::Spent { topic: topic.0, partition, offsets: encode(it) }).collect()
    })?;
    // No letter may go that a take-over could make dead again.
    live.stored(false).await.map(|()| wire::Answer { spent, ..Default::default() })
}

pub(super) async fn preview_seek(live: &Live, offset: u64, deadline: Instant) -> Result<wire::Answer> {
    let end = live.look(|queue, _| queue.taken_in())?;
    live.until(deadline, |queue| queue.is_sorted_to(end)).await?;
    let (skipped, settled, refiltered) = live.look(|queue, it| {
        let partition = it.catalog.partition(live.host.partition.tenure().0);
        let (start, holes) = partition.map(|it| (it.start.0, crate::queue::live::holes(it))).unwrap_or_default();
        let refiltered = queue.unsettled_within(offset..it.subscription.filtered_otherwise_before(live.host.slot.0).0);
        (queue.skipped_by_seek(offset), queue.settled_from(offset.max(start), &holes), refiltered)
    })?;
    // An owner that has been replaced would count what its successor has settled. And a queue that has never been
    // stored could not tell a successor what the seek has skipped.
    live.stored(true).await?;
    // A former filter has let these in. If time runs out, they all count as ones that the present filter leaves out.
    let affected =
        skipped + refiltered.len() - timeout_at(deadline, count_meant(live, refiltered)).await.unwrap_or(Ok(0))?;
    let repeated = timeout_at(deadline, count_meant(live, settled)).await.ok().transpose()?;
    Ok(wire::Answer { affected, repeated, ..Default::default() })
}

/// How many of these offsets have a message that is meant for the queue.
async fn count_meant(live: &Live, offsets: OffsetSet) -> Result<u64> {
    let (mut count, mut next) = (0, 0);
    loop {
        let some: Vec<_> = offset_set::starting_at(&offsets, next).take(READ_MESSAGES).collect();
        if some.is_empty() {
            return Ok(count);
        }
        let read = Audience { sieve: Sieve::Present, ..live.audience()? }.facts(&live.host, &some).await?;
        (count, next) = (count + read.facts.len() as u64, some[read.count - 1] + 1);
        tokio::task::yield_now().await;
    }
}

fn reach_to_wire(Reach { generation, messages_before, messages, letters_before, only }: Reach) -> wire::Reach {
    let letters = letters_before.into_iter().map(|(place @ (topic, partition), offset)| wire::LettersBefore {
        topic: topic.0,
        partition,
        offset,
        only: only.get(&place).map(encode).unwrap_or_default(),
    });
    wire::Reach { generation, messages_before, messages: encode(&messages), letters: letters.collect() }
}

fn reach_from_wire(wire::Reach { generation, messages_before, messages, letters }: wire::Reach) -> Result<Reach> {
    let set =
        |bytes: &[u8]| decode(bytes).map_err(|_| Error::invalid("`bound` is not one that a dry run has answered with"));
    let mut reach = Reach { generation, messages_before, messages: set(&messages)?, ..Reach::default() };
    for wire::LettersBefore { topic, partition, offset, only } in letters {
        reach.letters_before.insert((TopicId(topic), partition), offset);
        if !only.is_empty() {
            reach.only.insert((TopicId(topic), partition), set(&only)?);
        }
    }
    Ok(reach)
}
