//! Works through a partition's backlog with several fetches under way, so that the broker sends one answer while the
//! application takes the one before.
//!
//! Each fetch holds a slot, so every answer is taken off the connection as it comes and holds up no other call.
//! Whatever goes wrong ends the stream, and the plain fetch that follows deals with it.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::Duration;

use futures::{Stream, StreamExt, TryFutureExt};
use tidelog_proto::wire::batch::v1::{FETCH_AHEAD, FetchAheadRequest, FetchRequest};
use tidelog_proto::{Fetched, Offset, Position, limits};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::chunk::{Chunk, Source};
use super::reader::Readers;
use super::slots::{Slot, Slots};

const UNDER_WAY: usize = 3;

/// Answers of this size stay in the processor's cache from one copy to the next.
const ANSWER_BYTES: u32 = 1 << 20;

/// An application that leaves no slot free for this long has no use for a stream.
const IDLE_TIME: Duration = Duration::from_secs(1);

/// What is left to read of a partition, as its last answer shows it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Backlog {
    /// Where to read on.
    pub(super) next: Offset,
    /// The partition's end.
    pub(super) end: Offset,
    stop: Offset,
    /// How many offsets that answer has covered.
    answer_offsets: u64,
}

impl Backlog {
    pub(super) fn after(fetched: &Fetched, stop: Offset) -> Self {
        let next = fetched.next_offset().min(stop);
        Self { next, end: fetched.end, stop, answer_offsets: next.0.saturating_sub(fetched.offset.0) }
    }

    /// Whether something will be left after so many more answers like the last.
    pub(super) fn outlasts(&self, answers: usize) -> bool {
        let reached = self.next.0.saturating_add(self.answer_offsets.saturating_mul(answers as u64));
        self.answer_offsets > 0 && reached < self.end.min(self.stop).0
    }

    /// Calls `ask` for each answer that is wanted, and gives each that comes to `deliver`.
    async fn work_through(
        &mut self,
        slots: &Slots,
        mut ask: impl FnMut(),
        answers: impl Stream<Item = Option<Fetched>>,
        mut deliver: impl FnMut(Fetched, Offset, Slot),
    ) {
        let (mut answers, mut asked) = (pin!(answers), VecDeque::new());
        while self.outlasts(0) {
            tokio::select! {
                biased;
                taken = slots.take(), if asked.len() < UNDER_WAY && self.outlasts(asked.len()) => {
                    asked.push_back(taken);
                    ask();
                }
                answer = answers.next(), if !asked.is_empty() => {
                    let (Some(Some(fetched)), Some((slot, _))) = (answer, asked.pop_front()) else { return };
                    if fetched.batches.is_empty() {
                        return;
                    }
                    *self = Self::after(&fetched, self.stop);
                    deliver(fetched, self.next, slot);
                }
                () = sleep(if asked.is_empty() { IDLE_TIME } else { limits::ANSWER_TIME }) => return,
            }
        }
    }
}

impl Readers {
    /// Reads on for as long as that goes well, and leaves in `backlog` how far it has come.
    pub(super) async fn read_backlog(&self, source: Source, backlog: &mut Backlog) {
        let (route, (requests, queued)) = (self.routes.route_for_reading(source.partition), mpsc::unbounded_channel());
        let mut request = self.request(source.partition, Position::Offset(backlog.next), &route, Duration::ZERO);
        request.max_bytes = request.max_bytes.min(ANSWER_BYTES);
        let ask = move || {
            let fetch = Some(FetchRequest { from: request.from.take(), ..request.clone() });
            drop(requests.send(FetchAheadRequest { fetch }));
        };

        let opened = FETCH_AHEAD
            .open(route.broker.channel(), UnboundedReceiverStream::new(queued))
            .map_ok(tonic::Response::into_inner);
        let answers = opened.try_flatten_stream().map(|answer| answer.ok()?.fetched?.try_into().ok());
        let deliver = |fetched: Fetched, next, slot| {
            drop(self.sink.send(Ok(Chunk::new(source, fetched.offset..next, fetched.batches, slot))));
        };
        tokio::select! {
            biased;
            () = backlog.work_through(&self.slots, ask, answers, deliver) => {}
            () = self.owner_changes(source.partition, &route) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tidelog_proto::batch::{BatchBuilder, Compression};
    use tidelog_proto::{Message, StoredBatch, Timestamp};

    use super::super::slots::SPARE_SLOTS;
    use super::*;

    const END: u64 = 100;

    fn one_message_at(offset: u64) -> Fetched {
        let mut builder = BatchBuilder::default();
        builder.push(&Message::new("paid"), Timestamp(1));
        let stored = StoredBatch { first_offset: Offset(offset), batch: builder.finish(Compression::None, None) };
        Fetched { offset: Offset(offset), batches: vec![stored], end: Offset(END), unstable: None }
    }

    /// Reads from offset 1 up to `stop`. Returns how many fetches had been sent at each delivery, and where it ended.
    async fn read(stop: u64, answers: impl Stream<Item = Option<Fetched>>, keeps_slots: bool) -> (Vec<usize>, u64) {
        let (mut backlog, slots) = (Backlog::after(&one_message_at(0), Offset(stop)), Slots::default());
        let (sent, mut sent_by_then, mut kept) = (Cell::new(0), Vec::new(), Vec::new());
        let deliver = |_, _, slot| {
            sent_by_then.push(sent.get());
            kept.extend(keeps_slots.then_some(slot));
        };
        backlog.work_through(&slots, || sent.update(|sent| sent + 1), answers, deliver).await;
        assert_eq!(slots.free(), SPARE_SLOTS - kept.len());
        (sent_by_then, backlog.next.0)
    }

    fn answers_before(offset: u64) -> impl Stream<Item = Option<Fetched>> {
        futures::stream::iter((1..offset).map(one_message_at).map(Some))
    }

    #[tokio::test(start_paused = true)]
    async fn several_fetches_are_under_way_and_none_goes_past_the_stop() {
        assert_eq!(read(7, answers_before(END), false).await, (vec![3, 4, 5, 6, 6, 6], 7));
    }

    #[tokio::test(start_paused = true)]
    async fn an_application_that_takes_nothing_is_sent_no_more_than_its_slots_hold() {
        assert_eq!(read(END, answers_before(END), true).await, (vec![3, 4, 4, 4], 5));
    }

    #[tokio::test(start_paused = true)]
    async fn it_ends_after_the_last_good_answer() {
        let empty = Fetched { batches: Vec::new(), ..one_message_at(3) };
        for bad in [None, Some(empty)] {
            let answers = answers_before(3).chain(futures::stream::iter([bad, Some(one_message_at(4))]));
            assert_eq!(read(END, answers, false).await.1, 3);
        }
        assert_eq!(read(END, answers_before(3), false).await.1, 3);
        assert_eq!(read(END, answers_before(3).chain(futures::stream::pending()), false).await.1, 3);
    }
}
