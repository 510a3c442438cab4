//! Receives and settlements that name terms of their own.

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// Takes several of a key, for a second.
fn briefly(rig: &mut Rig, most: usize) -> (Taker, Vec<Delivered>) {
    rig.catch_up();
    let taker = Taker { several_per_key: true, visibility_timeout: Some(SECOND), ..rig.taker(None, most) };
    (taker, rig.take(&taker))
}

fn attempts(delivered: &[Delivered]) -> Vec<(u64, u32)> {
    delivered.iter().map(|it| (it.offset, it.attempt)).collect()
}

#[test]
fn several_messages_of_a_key_go_out_together_and_hold_the_rest_up() {
    let mut rig = rig(Mode::Fifo, |facts| Facts { key: facts.offset % 2, ..facts });
    rig.append(8);
    let (first, delivered) = briefly(&mut rig, 3);
    assert_eq!(attempts(&delivered), [(0, 1), (2, 1), (4, 1)]);
    rig.queue.handle_verdict(&ACK, &[(0, first.token)], rig.now);
    assert_eq!(attempts(&briefly(&mut rig, 9).1), [(1, 1), (3, 1), (5, 1), (7, 1)]);

    rig.take_over();
    assert_eq!(briefly(&mut rig, 9).1, []);
    rig.now = rig.now.plus(SECOND);
    assert_eq!(attempts(&briefly(&mut rig, 7).1), [(1, 2), (3, 2), (5, 2), (7, 2), (2, 2), (4, 2), (6, 1)]);
}

#[test]
fn a_late_ack_settles_only_what_has_been_delivered() {
    let mut rig = rig(Mode::Shared, |facts| facts);
    rig.append(3);
    let (first, _) = briefly(&mut rig, 2);
    rig.now = rig.now.plus(SECOND);
    assert_eq!(offsets(&take(&mut rig, None, 1)), [0]);
    let mut receipts = [0, 1, 2].map(|offset| (offset, first.token));
    assert_eq!(rig.queue.handle_verdict(&ACK, &receipts, rig.now), [0, 1, 2]);
    rig.queue.reclaim(&mut receipts, rig.now);
    assert_eq!(rig.queue.handle_verdict(&ACK, &receipts, rig.now), [2]);
    rig.take_over();
    assert_eq!((rig.queue.counts().acked, offsets(&take(&mut rig, None, 9))), (2, vec![2]));
}

#[test]
fn a_repeat_gets_the_same_attempts_and_their_timeout_starts_again() {
    let mut rig = rig(Mode::Fifo, |facts| facts);
    rig.append(2);
    let (taker, delivered) = briefly(&mut rig, 2);
    rig.queue.handle_verdict(&ACK, &[(0, taker.token)], rig.now);
    rig.take_over();
    rig.now = rig.now.plus(SECOND / 2);
    assert_eq!(rig.queue.handle_repeat(&taker, &[0, 1], rig.now), delivered[1..]);
    rig.now = rig.now.plus(SECOND / 2);
    assert_eq!(briefly(&mut rig, 2).1, []);
}

#[test]
fn the_time_of_a_first_delivery_keeps_opening() {
    let mut rig = rig(Mode::Shared, |facts| facts);
    rig.append(1);
    let stored = include_bytes!("../../../../../fixtures/queue-first-delivery-v2.bin");
    rig.records = vec![QueueRecord::decode(&stored[..]).unwrap()];
    rig.restore();
    for attempt in [3, 4] {
        let again = briefly(&mut rig, 1).1;
        assert_eq!((again[0].attempt, again[0].first_delivered_at), (attempt, Some(Timestamp(987_654))));
        rig.now = rig.now.plus(SECOND);
        rig.take_over();
    }
}
