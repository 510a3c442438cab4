//! What a batch of 1 MiB goes through between its producer and its consumer. `copy` is the yardstick for the others.

use std::convert::Infallible;

use bytes::Bytes;
use divan::{Bencher, black_box, black_box_drop};
use futures::FutureExt;
use tidelog_proto::batch::{Batch, BatchBuilder, Compression, Records};
use tidelog_proto::bulk::{Senders, Server};
use tidelog_proto::entry::{Contents, Entry};
use tidelog_proto::wire::bookie::v1::{READ, ReadRequest, ReadResponse};
use tidelog_proto::{EntryId, LogKind, Message, Offset, PartitionId, Result, SegmentId, StoredBatch, Timestamp};
use tonic::body::Body;

const BODY_BYTES: [usize; 2] = [100, 1024];

fn main() {
    divan::main();
}

fn batch(body_bytes: usize) -> Batch {
    let (mut builder, message) = (BatchBuilder::with_capacity(1 << 20), Message::new(vec![7; body_bytes]));
    while builder.size_bytes() + 2 * message.size_bytes() < 1 << 20 {
        builder.push(&message, Timestamp(1));
    }
    builder.finish(Compression::None, None)
}

fn entry(batch: &Batch) -> Entry {
    let segment = SegmentId { partition: PartitionId(1), log: LogKind::Messages, number: 0 };
    Entry::new(segment, EntryId(0), 0, Contents::default(), batch.clone().into())
}

#[divan::bench]
fn copy(bencher: Bencher) {
    let (from, mut to) = (Bytes::from(batch(1024)), Vec::new());
    bencher.bench_local(|| from[..].clone_into(black_box(&mut to)));
}

#[divan::bench(args = BODY_BYTES)]
fn build(body_bytes: usize) -> Batch {
    batch(body_bytes)
}

#[divan::bench(args = BODY_BYTES)]
fn validate(bencher: Bencher, body_bytes: usize) {
    let batch = batch(body_bytes);
    bencher.bench(|| black_box(&batch).validate().expect("it is sound"));
}

#[divan::bench]
fn make_an_entry(bencher: Bencher) {
    let batch = batch(1024);
    bencher.bench(|| entry(black_box(&batch)));
}

/// Both ends of a bookie's read, without a socket between them.
#[divan::bench]
fn frame_and_verify_an_entry(bencher: Bencher) {
    let no_others = tower::service_fn(async |_: http::Request<Body>| Ok::<_, Infallible>(http::Response::default()));
    let bookie = Server::new(no_others, entry(&batch(1024)), Senders::Nodes)
        .unary(READ, |entry, _| async { Ok(ReadResponse { entries: vec![entry.into()] }) });
    bencher.bench(|| {
        let answer = READ.call(bookie.clone(), ReadRequest::default()).now_or_never().expect("nothing waits");
        Entry::try_from(answer.expect("it is served").into_inner().entries.remove(0)).expect("it is sound")
    });
}

#[divan::bench]
fn frame_for_kafka(bencher: Bencher) {
    let stored = StoredBatch { first_offset: Offset(0), batch: batch(1024) };
    bencher.bench(|| black_box(&stored).to_kafka(0));
}

#[divan::bench(args = BODY_BYTES)]
fn consume(bencher: Bencher, body_bytes: usize) {
    let batch = batch(body_bytes);
    bencher.bench(|| black_box(&batch).records().expect("it is sound").for_each(black_box_drop));
}

/// The owner's part and the worker's.
#[divan::bench(args = BODY_BYTES)]
fn deliver_as_a_run(bencher: Bencher, body_bytes: usize) {
    let batch = batch(body_bytes);
    let deliver = || -> Result<()> {
        let mut records = black_box(&batch).records()?;
        for offset_delta in 0..batch.message_count() {
            black_box_drop(records.take_at(offset_delta.into())?);
        }
        Records::of_run(records.run(0..records.size_bytes(), batch.message_count()))?.for_each(black_box_drop);
        Ok(())
    };
    bencher.bench(|| deliver().expect("it is sound"));
}
