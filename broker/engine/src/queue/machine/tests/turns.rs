//! Fair queues.

use super::*;

fn fair(mode: Mode, key_at: impl Fn(u64) -> u64 + 'static) -> Rig {
    let settings = SubscriptionSettings { mode, fair: true, max_attempts: 0, ..SubscriptionSettings::new("t", "s") };
    Rig::new(settings, Capacity::shared_by(1), move |offset| {
        Some(Facts { offset, key: key_at(offset), ..Default::default() })
    })
}

#[test]
fn a_key_with_a_long_backlog_delays_no_other() {
    const NOISY: u64 = 100_000;
    let mut rig = fair(Mode::Shared, |offset| if offset < NOISY { 1 } else { offset % 2 * 2 });
    rig.append(NOISY);
    assert_eq!(offsets(&take(&mut rig, None, 2)), [0, 1]);
    rig.append(4);
    // The even ones have no key, and that line has not had a turn yet.
    assert_eq!(offsets(&take(&mut rig, None, 4)), [NOISY, 2, NOISY + 1, NOISY + 2]);
    assert_eq!(offsets(&take(&mut rig, None, 4)), [3, NOISY + 3, 4, 5]);
}

#[test]
fn every_message_comes_once_however_many_keys_there_are_and_whatever_else_settles_some() {
    let mut rig = fair(Mode::Shared, |offset| offset % 1_500);
    rig.append(6_000);
    let mut delivered = take(&mut rig, None, 700);
    let cancelled = offset_set::of_range(2_000..3_000);
    assert_eq!(rig.queue.handle_cancel(&cancelled, rig.now), 1_000);
    delivered.extend(take(&mut rig, None, 700));
    rig.take_over();
    rig.append(1_000);
    while let some @ [_, ..] = &take(&mut rig, None, 700)[..] {
        delivered.extend(some);
    }
    delivered.sort_unstable();
    assert_eq!(offsets(&delivered), Vec::from_iter((0..2_000).chain(3_000..7_000)));
    assert!(rig.queue.tenants.is_empty());
}

#[test]
fn in_fifo_mode_a_key_that_has_had_its_turn_goes_behind_those_that_wait() {
    let mut rig = fair(Mode::Fifo, |offset| [1, 1, 1, 2, 3][offset as usize]);
    rig.append(4);
    let mut order = Vec::new();
    for step in 0..5 {
        let taken = take(&mut rig, None, 1);
        rig.queue.handle_verdict(&ACK, &taken, rig.now);
        order.extend(offsets(&taken));
        if step == 0 {
            rig.append(1);
        }
    }
    assert_eq!(order, [0, 3, 1, 4, 2]);
}
