//! Dead letters and counts through losses.

use tidelog_proto::Epoch;

use super::rig::{DEAD_LETTERS, HOME};
use super::*;

fn reject_next(rig: &mut Rig) -> Transfer {
    rig.append(1);
    let taken = take(rig, None, 1);
    rig.queue.handle_verdict(&Verdict::Reject { note: None }, &taken, rig.now);
    Transfer { from: HOME, to: DEAD_LETTERS, offsets: offsets(&taken).into_iter().collect(), routed_by: 0 }
}

#[test]
fn a_queue_whose_state_has_gone_back_uses_no_stamp_a_second_time() {
    let mut rig = rig(Mode::Shared, |facts| facts);
    let mut stamps = Vec::new();
    for (epoch, is_stored) in [(1, true), (1, false), (2, false), (3, true), (3 + (1 << 15), true)] {
        let transfer = reject_next(&mut rig);
        rig.queue.handle_transfer_begun(transfer, Epoch(epoch), epoch << 16);
        let stamp = rig.queue.poll_transfer().unwrap().1;
        assert!(!stamps.contains(&stamp), "{stamp:?}");
        stamps.push(stamp);
        rig.queue.handle_transfer_ended(Moved::To(epoch..epoch + 1), rig.now);
        if is_stored { rig.take_over() } else { rig.restore() }
    }
}

#[test]
fn letters_that_their_topic_has_lost_count_as_removed() {
    let mut rig = rig(Mode::Shared, |facts| facts);
    (0..5).for_each(|_| _ = reject_next(&mut rig));
    rig.finish_moves();
    let mut counts_after = |kept: fn(Place) -> Option<Kept>| {
        rig.queue.handle_kept(kept);
        rig.take_over();
        (rig.queue.counts().dead_lettered, rig.queue.counts().removed)
    };
    assert_eq!(counts_after(|_| Some(Kept { start: 1, holes: vec![2..3, 9..99] })), (3, 2));
    assert_eq!(counts_after(|_| None), (0, 5));
}

#[test]
fn jumps_cost_nothing_and_count_as_no_messages_also_once_retention_has_passed_them() {
    let (mut rig, jump) = (rig(Mode::Shared, |facts| facts), 10 * Upkeep::JUMP);
    rig.append(4);
    rig.catch_up();
    rig.take_over();
    // Offsets 4 and 5 came before the first jump, and two more after it, of which one is kept.
    (rig.start, rig.end) = (jump + 7, 2 * jump + 10);
    rig.holes.push(jump + 8..2 * jump + 8);
    assert_eq!(offsets(&take(&mut rig, None, 9)), [jump + 7, 2 * jump + 8, 2 * jump + 9]);
    assert_eq!(rig.queue.counts().removed, 7);
}

#[test]
fn a_message_that_leaves_the_log_while_it_moves_is_a_dead_letter_or_removed_and_not_both() {
    for (moved, expected) in [(Moved::To(0..1), (1, 0)), (Moved::Gone, (0, 1)), (Moved::Refused, (0, 1))] {
        let settings = SubscriptionSettings::new("t", "s");
        let mut rig = Rig::new(settings, Capacity::shared_by(1), |offset| Some(Facts { offset, ..Facts::default() }));
        rig.append(1);
        let taken = take(&mut rig, None, 1);
        rig.queue.handle_verdict(&Verdict::Reject { note: None }, &taken, rig.now);
        let transfer = Transfer { from: HOME, to: DEAD_LETTERS, offsets: [0].into(), routed_by: 0 };
        assert!(rig.queue.handle_transfer_begun(transfer, Epoch(1), 7));
        rig.start = 1;
        rig.catch_up();
        rig.queue.handle_transfer_ended(moved, rig.now);
        rig.catch_up();
        let counts = rig.queue.counts();
        assert_eq!(((counts.dead_lettered, counts.removed), counts.backlog), (expected, 0));
    }
}

#[test]
fn an_ack_that_is_tried_again_has_not_counted_for_a_dead_letter_or_in_the_place_of_a_later_delivery() {
    let mut rig = Rig::new(SubscriptionSettings::new("t", "s"), Capacity::shared_by(1), |offset| {
        Some(Facts { offset, ..Facts::default() })
    });
    rig.append(3);
    let first = take(&mut rig, None, 3);
    rig.queue.handle_verdict(&Verdict::Nack { delay: Some(Duration::ZERO), note: None }, &first[1..2], rig.now);
    let again = take(&mut rig, None, 1)[0];
    rig.queue.handle_verdict(&Verdict::Reject { note: None }, &first[2..], rig.now);
    let transfer = Transfer { from: HOME, to: DEAD_LETTERS, offsets: [2].into(), routed_by: 0 };
    assert!(rig.queue.handle_transfer_begun(transfer, Epoch(1), 7));
    rig.store(false);
    rig.queue.handle_verdict(&ACK, &[first[0], again], rig.now);
    rig.queue.handle_transfer_ended(Moved::To(0..1), rig.now);

    let have_counted = |rig: &Rig| [first[0], first[1], again, first[2]].map(|it| rig.queue.has_acked(it));
    assert_eq!(have_counted(&rig), [true, false, true, false]);
    rig.take_over();
    assert_eq!(have_counted(&rig), [true, false, true, false]);
    rig.store(true);
    rig.take_over();
    assert_eq!(have_counted(&rig), [true, false, true, false]);
}

#[test]
fn an_ack_that_is_tried_again_has_not_counted_for_a_message_that_was_removed_meanwhile() {
    let mut rig = rig(Mode::Shared, |facts| facts);
    rig.append(1);
    let taken = take(&mut rig, None, 1)[0];
    rig.store(false);
    rig.start = 1;
    rig.catch_up();
    assert!(rig.queue.is_settled(0) && !rig.queue.has_acked(taken));
    rig.take_over();
    assert!(!rig.queue.has_acked(taken));
}

#[test]
fn an_ack_that_is_tried_again_has_not_counted_for_a_message_that_a_seek_has_passed() {
    let mut rig = rig(Mode::Shared, |facts| facts);
    rig.append(3);
    let taken = take(&mut rig, None, 3);
    rig.queue.handle_verdict(&ACK, &taken[..1], rig.now);
    rig.queue.handle_verdict(&Verdict::Release, &taken[1..2], rig.now);
    rig.queue.handle_cancel(&[1].into(), rig.now);
    rig.handle_floor(Floor { generation: 1, offset: tidelog_proto::Offset(3) });

    let have_counted = |rig: &Rig| Vec::from_iter(taken.iter().map(|it| rig.queue.has_acked(*it)));
    assert_eq!(have_counted(&rig), [true, false, false]);
    rig.store(true);
    rig.take_over();
    assert_eq!(have_counted(&rig), [true, false, false]);
}

#[test]
fn an_ack_that_is_tried_again_has_counted_for_a_message_that_a_seek_had_taken_back() {
    let mut rig = rig(Mode::Shared, |facts| facts);
    rig.append(1);
    take(&mut rig, None, 1);
    rig.handle_floor(Floor { generation: 1, ..Floor::default() });
    let anew = take(&mut rig, None, 1);
    rig.queue.handle_verdict(&ACK, &anew, rig.now);
    assert!(rig.queue.has_acked(anew[0]));
}

#[test]
fn a_message_that_a_seek_passes_while_it_moves_in_vain_is_in_a_total() {
    for (moved, expected) in [(Moved::To(0..1), [1, 0, 0]), (Moved::Gone, [0, 1, 0]), (Moved::Refused, [0, 0, 1])] {
        let mut rig = Rig::new(SubscriptionSettings::new("t", "s"), Capacity::shared_by(1), |offset| {
            Some(Facts { offset, ..Facts::default() })
        });
        let transfer = reject_next(&mut rig);
        assert!(rig.queue.handle_transfer_begun(transfer, Epoch(1), 7));
        rig.handle_floor(Floor { generation: 1, offset: tidelog_proto::Offset(1) });
        rig.queue.handle_transfer_ended(moved, rig.now);
        let counts = rig.queue.counts();
        assert_eq!([counts.dead_lettered, counts.removed, counts.purged], expected);
    }
}
