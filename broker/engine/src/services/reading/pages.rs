//! Turns the whole batches that are read into answers of plain messages, within a count and a size.

use std::collections::VecDeque;
use std::iter::Peekable;

use tidelog_env::Env;
use tidelog_node::server::Held;
use tidelog_proto::batch::Compression;
use tidelog_proto::{Error, ErrorCode, FetchLimits, Fetched, Offset, Result, StoredBatch, StoredMessage};

use super::holding;

/// How many messages an answer has at most, unless the request says otherwise.
pub const DEFAULT_MESSAGES: usize = 100;

/// What an answer has beside its messages, in either encoding.
const ENVELOPE_BYTES: usize = 96;

/// A compressed batch above this size is decompressed off the async threads.
const INLINE_COMPRESSED_BYTES: usize = 16 << 10;

type Messages = Peekable<Box<dyn Iterator<Item = Result<StoredMessage>> + Send>>;

/// Consecutive messages, as a door has encoded them.
pub struct Page<T> {
    /// In order of offset.
    pub messages: Vec<T>,
    /// Where to read on.
    pub next_offset: Offset,
    /// The end of the partition.
    pub end: Offset,
}

/// What is left of one read. A stream takes page after page from it, so that each batch is opened once.
pub(crate) struct Pages {
    partition: u32,
    open: Option<Messages>,
    unopened: VecDeque<StoredBatch>,
    next_offset: Offset,
    /// Where the next read starts.
    read_end: Offset,
    end: Offset,
    /// The memory for its batches, and for the open one once more if that is compressed.
    held: Held,
    read_bytes: usize,
}

impl Pages {
    pub(crate) fn new(partition: u32, (fetched, held): (Fetched, Held)) -> Self {
        let (read_end, read_bytes) = (fetched.next_offset(), fetched.size_bytes());
        let Fetched { offset, batches, end, .. } = fetched;
        Self { partition, open: None, unopened: batches.into(), next_offset: offset, read_end, end, held, read_bytes }
    }

    /// Where to read on, once every message has been taken.
    pub(crate) fn exhausted_at(&self) -> Option<Offset> {
        (self.next_offset >= self.read_end).then_some(self.next_offset)
    }

    /// The next page. `encode` gives a message's form in the answer, and the size of that.
    pub(crate) async fn take<T>(
        &mut self,
        env: &Env,
        limits: FetchLimits,
        encode: impl Fn(&StoredMessage) -> (T, usize),
    ) -> Result<Page<T>> {
        let (mut messages, mut size_bytes) = (Vec::new(), ENVELOPE_BYTES);
        while messages.len() < limits.max_messages {
            let Some(next) = self.open.as_mut().and_then(Peekable::peek) else {
                if self.open_next(env).await? {
                    continue;
                }
                self.next_offset = self.next_offset.max(self.read_end);
                break;
            };
            let stored = next.as_ref().map_err(|error| damaged(self.partition, self.next_offset, error))?;
            let (encoded, encoded_bytes) = encode(stored);
            size_bytes += encoded_bytes;
            if size_bytes > limits.max_bytes && !messages.is_empty() {
                break;
            }
            messages.push(encoded);
            self.next_offset = stored.offset + 1;
            self.open.as_mut().and_then(Iterator::next);
            tokio::task::coop::consume_budget().await;
        }
        if self.exhausted_at().is_some() {
            // An idle stream must not keep its last batch in memory.
            (self.open, self.held) = Default::default();
        }
        Ok(Page { messages, next_offset: self.next_offset, end: self.end })
    }

    async fn open_next(&mut self, env: &Env) -> Result<bool> {
        let Some(stored) = self.unopened.pop_front() else { return Ok(false) };
        let (partition, from) = (self.partition, self.next_offset);
        let is_compressed = stored.batch.compression() != Ok(Compression::None);
        self.open = None;
        let records = loop {
            let batch = stored.batch.clone();
            let is_heavy = is_compressed && batch.size_bytes() > INLINE_COMPRESSED_BYTES;
            let records = if is_heavy { env.compute(move || batch.records()).await } else { batch.records() };
            let records = records.map_err(|error| damaged(partition, from, &error))?;
            let size_bytes = self.read_bytes + records.size_bytes();
            if !is_compressed || self.held.try_resize(size_bytes) {
                break records;
            }
            drop(records);
            if let Err(error) = holding::wait_for(&mut self.held, size_bytes).await {
                self.unopened.push_front(stored);
                return Err(error);
            }
        };
        let opened = stored.messages_in(records, partition, from).map_err(|error| damaged(partition, from, &error))?;
        let messages: Box<dyn Iterator<Item = _> + Send> = Box::new(opened);
        self.open = Some(messages.peekable());
        Ok(true)
    }
}

/// A stored batch was valid when it was published, so the reader is not to blame.
fn damaged(partition: u32, offset: Offset, cause: &Error) -> Error {
    Error::new(ErrorCode::DataDamaged, format!("offset {offset} of partition {partition} cannot be read: {cause}"))
}

#[cfg(test)]
mod tests {
    use tidelog_proto::batch::BatchBuilder;
    use tidelog_proto::{Message, Timestamp};

    use super::*;

    /// The offsets on each page of a read from offset 2, of three batches of four messages.
    async fn paged(max_messages: usize, max_bytes: usize) -> Vec<Vec<u64>> {
        let batches = [(0, Compression::None), (4, Compression::Zstd), (8, Compression::Lz4)].map(|(first, codec)| {
            let mut builder = BatchBuilder::default();
            (0..4).for_each(|_| builder.push(&Message::new(vec![b'x'; 1000]), Timestamp(1)));
            StoredBatch { first_offset: Offset(first), batch: builder.finish(codec, None) }
        });
        let mut pages = Pages::new(
            0,
            (Fetched { offset: Offset(2), batches: batches.into(), end: Offset(20), unstable: None }, Held::default()),
        );
        let limits = FetchLimits { max_messages, max_bytes, ..FetchLimits::default() };
        let mut taken = Vec::new();
        while pages.exhausted_at().is_none() {
            let page = pages.take(&Env::real(), limits, |stored| (stored.offset.0, 1000)).await.unwrap();
            assert_eq!(page.next_offset.0, page.messages.last().unwrap() + 1);
            taken.push(page.messages);
        }
        assert_eq!(pages.exhausted_at(), Some(Offset(12)));
        taken
    }

    #[tokio::test]
    async fn pages_cross_batches_without_a_gap_or_a_repeat() {
        assert_eq!(paged(3, 1 << 20).await, [vec![2, 3, 4], vec![5, 6, 7], vec![8, 9, 10], vec![11]]);
    }

    #[tokio::test]
    async fn a_page_stays_under_its_size_or_holds_one_message() {
        assert_eq!(paged(100, 5_000).await, [vec![2, 3, 4, 5], vec![6, 7, 8, 9], vec![10, 11]]);
        assert_eq!(paged(100, 1).await.len(), 10);
    }
}
