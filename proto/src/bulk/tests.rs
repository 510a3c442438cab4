use bytes::Bytes;
use futures::{FutureExt, TryStreamExt};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tonic::Code;

use super::*;
use crate::wire::bookie::v1::{Entry, ReadResponse};

fn answer(payload_sizes: &[usize]) -> ReadResponse {
    let entry = |size: &usize| Entry { header: "head".into(), payload: (0..*size).map(|at| at as u8).collect() };
    ReadResponse { entries: payload_sizes.iter().map(entry).collect() }
}

fn frames(answers: Vec<Result<ReadResponse, Status>>) -> Vec<Frame<Bytes>> {
    let body = Outgoing::answers(stream::iter(answers).boxed());
    body.into_stream().try_collect().now_or_never().unwrap().unwrap()
}

fn body(frames: Vec<Frame<Bytes>>) -> Body {
    Body::new(StreamBody::new(stream::iter(frames).map(Ok::<_, Status>)))
}

fn all(incoming: Incoming<ReadResponse>) -> Vec<Result<ReadResponse, Code>> {
    incoming.map_err(|status| status.code()).collect().now_or_never().unwrap()
}

#[test]
fn a_large_field_is_copied_neither_out_nor_in() {
    let sent = answer(&[SHARED_BYTES, 10, 3 * SHARED_BYTES]);
    let received = all(Incoming::answers(body(frames(vec![Ok(sent.clone())])))).remove(0).unwrap();
    let is_same = |place: usize| sent.entries[place].payload.as_ptr() == received.entries[place].payload.as_ptr();
    assert_eq!([0, 1, 2].map(is_same), [true, false, true]);
    assert_eq!(received, sent);
}

#[test]
fn a_client_cannot_pin_a_buffer_with_a_small_part_of_it() {
    let sent = answer(&[2 * SHARED_BYTES, 1 << 20]);
    let received = all(Incoming::requests(body(frames(vec![Ok(sent.clone())])), Senders::Clients)).remove(0).unwrap();
    let is_same = |place: usize| sent.entries[place].payload.as_ptr() == received.entries[place].payload.as_ptr();
    assert_eq!([0, 1].map(is_same), [false, true]);
}

#[test]
fn an_error_follows_the_answers_before_it() {
    let sent = vec![Ok(answer(&[1])), Err(Status::data_loss("why")), Ok(answer(&[2]))];
    assert_eq!(all(Incoming::answers(body(frames(sent)))), [Ok(answer(&[1])), Err(Code::DataLoss)]);
}

#[test]
fn a_body_that_is_cut_short_or_is_not_grpc_is_an_error() {
    let only = |bytes: &'static [u8]| body(vec![Frame::data(bytes.into())]);
    for bytes in [&b"\0\0"[..], b"\0\0\0\0\x03a", b"\x01\0\0\0\0", b"\0\xff\0\0\0", b"\0\0\0\0\x01\x0a"] {
        assert_eq!(all(Incoming::requests(only(bytes), Senders::Clients)), [Err(Code::InvalidArgument)], "{bytes:?}");
        assert_eq!(all(Incoming::answers(only(bytes))), [Err(Code::Internal)], "{bytes:?}");
    }
    assert_eq!(all(Incoming::answers(only(b""))), [Err(Code::Unknown)]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn messages_have_protobufs_own_bytes_and_survive_any_cuts(
        sizes in prop::collection::vec(prop::collection::vec(prop_oneof![0..9usize, 0..3 * SHARED_BYTES], 0..4), 0..4),
        cuts in prop::collection::vec(prop_oneof![1..9usize, 1..5 * SHARED_BYTES], 0..20),
    ) {
        let sent: Vec<_> = sizes.iter().map(|sizes| answer(sizes)).collect();
        let mut frames = frames(sent.iter().cloned().map(Ok).collect());
        let trailers = frames.pop().unwrap();
        let mut bytes = Bytes::from(frames.iter().map(|frame| &frame.data_ref().unwrap()[..]).collect::<Vec<_>>().concat());
        let framed = |it: &ReadResponse| [&[0][..], &(it.encoded_len() as u32).to_be_bytes(), &it.encode_to_vec()].concat();
        prop_assert_eq!(&bytes, &sent.iter().flat_map(framed).collect::<Vec<_>>());

        let cut = cuts.into_iter().chain([usize::MAX]).map(|size| Frame::data(bytes.split_to(size.min(bytes.len()))));
        let received = all(Incoming::answers(body(cut.chain([trailers]).collect())));
        prop_assert_eq!(received, sent.into_iter().map(Ok).collect::<Vec<_>>());
    }
}
