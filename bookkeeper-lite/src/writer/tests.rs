//! The writer's protocol, as scripts. Bookies are 1, 2, 3 and so on, and entry `n` holds the message at offset `n`.

use tidelog_metadata::Command;
use tidelog_proto::{EntryId, PartitionId, SegmentId};

use super::*;
use crate::client::Stored;

const POLICY: RollPolicy = RollPolicy {
    seal_before: 0,
    replicas: 3,
    segment_bytes: 1 << 20,
    segment_age: Duration::from_secs(3600),
    give_up_after: Some(Duration::from_secs(6)),
};

/// Places on the lowest healthy bookies, and fills up with the others of 1 to 3.
struct Healthy(Vec<u64>);

impl Surroundings for Healthy {
    fn place(&self, Need { replicas, full, .. }: Need<'_>) -> Result<Placement, PlacementError> {
        if self.0.iter().filter(|id| !full.contains(&NodeId(**id))).count() < 2 && !full.is_empty() {
            return Err(PlacementError::Full);
        }
        let healthy = self.0.len().min(replicas);
        let others = (1..=3).filter(|id| !self.0.contains(id));
        let ensemble = self.0.iter().copied().chain(others).take(replicas).map(NodeId).collect();
        if healthy < 2 { Err(PlacementError::Unreachable) } else { Ok(Placement { ensemble, healthy }) }
    }

    fn is_healthy(&self, bookie: NodeId) -> bool {
        self.0.contains(&bookie.0)
    }
}

struct Script {
    chain: Chain,
    bookies: Healthy,
    now: Instant,
    appended: u64,
}

fn segment(number: u64) -> SegmentId {
    SegmentId { partition: PartitionId(1), log: LogKind::Messages, number }
}

impl Script {
    /// A writer whose segment 0 is open on bookies 1, 2 and 3.
    fn open(policy: RollPolicy) -> Self {
        let chain = Chain::new(segment(0), Offset(0), Epoch(1), policy);
        let mut script = Self { chain, bookies: Healthy(vec![1, 2, 3]), now: Instant::now(), appended: 0 };
        script.chain.handle_wanted();
        script.commits("open 0 on [1, 2, 3]").expect(&["Writable"]);
        script
    }

    fn append(&mut self) -> &mut Self {
        let (first_offset, next_offset) = (Offset(self.appended), Offset(self.appended + 1));
        self.appended += 1;
        self.chain.handle_append(Contents { first_offset, next_offset, ..Contents::default() }, Bytes::new(), self.now);
        self
    }

    fn ack(&mut self, bookie: u64, (number, entry): (u64, u64), stored: Stored) -> &mut Self {
        let ack = Ack { bookie: NodeId(bookie), segment: segment(number), entry: EntryId(entry), stored };
        self.chain.handle_ack(ack, self.now);
        self
    }

    fn stored(&mut self, bookies: &[u64], entry: (u64, u64)) -> &mut Self {
        bookies.iter().fold(self, |script, bookie| script.ack(*bookie, entry, Stored::Yes))
    }

    fn after(&mut self, seconds: u64) -> &mut Self {
        self.now += Duration::from_secs(seconds);
        self
    }

    fn proposal(&mut self) -> Option<String> {
        self.chain.advance(self.now, &self.bookies);
        self.chain.poll_command().map(|command| match command {
            Command::OpenSegment { id, ensemble, .. } => {
                format!("open {} on {:?}", id.number, ensemble.iter().map(|bookie| bookie.0).collect::<Vec<_>>())
            }
            Command::SealSegment { id, seal, .. } => {
                format!("seal {} at entry {}, offsets {}..{}", id.number, seal.end, seal.first_offset, seal.next_offset)
            }
            other => panic!("{other:?}"),
        })
    }

    /// The writer proposes `expected`, and metadata commits it.
    #[track_caller]
    fn commits(&mut self, expected: &str) -> &mut Self {
        assert_eq!(self.proposal().as_deref(), Some(expected));
        self.chain.handle_committed();
        self
    }

    /// The writer's sends and then its events since the last call, without [`Event::Flushed`].
    #[track_caller]
    fn expect(&mut self, expected: &[&str]) -> &mut Self {
        self.chain.advance(self.now, &self.bookies);
        let sends: Vec<_> = std::iter::from_fn(|| self.chain.poll_send()).collect();
        let mut seen = Vec::new();
        for same in sends.chunk_by(|a, b| a.1 == b.1) {
            let (header, to) = (&same[0].1.header, same.iter().map(|(bookie, _)| bookie.0).collect::<Vec<_>>());
            seen.push(format!(
                "send {} as {}.{} to {to:?}",
                header.contents.first_offset, header.segment.number, header.entry
            ));
        }
        while let Some(event) = self.chain.poll_event() {
            match &event {
                Event::Flushed(_) => {}
                Event::Confirmed(entry) => seen.push(format!("confirm {}", entry.header.contents.first_offset)),
                other => seen.push(format!("{other:?}")),
            }
            if matches!(event, Event::Stopped(_)) {
                break;
            }
        }
        assert_eq!(seen, expected);
        self
    }
}

#[test]
fn entries_are_pipelined_and_confirmed_in_order_at_a_majority() {
    let mut script = Script::open(POLICY);
    script.append().append().expect(&["send 0 as 0.0 to [1, 2, 3]", "send 1 as 0.1 to [1, 2, 3]"]);
    script.stored(&[1], (0, 1));
    assert_eq!(script.chain.poll_event(), Some(Event::Flushed(2)));
    script.expect(&[]);
    script.stored(&[3], (0, 0)).expect(&["confirm 0"]);
    script.stored(&[2], (0, 1)).expect(&["confirm 1"]);
    script.stored(&[3], (0, 1)).expect(&[]);
}

#[test]
fn a_roll_writes_on_until_the_next_segment_is_registered_and_switches_once_all_is_confirmed() {
    let mut script = Script::open(RollPolicy { segment_bytes: 1, ..POLICY });
    script.append().expect(&["send 0 as 0.0 to [1, 2, 3]"]);
    script.append().expect(&["send 1 as 0.1 to [1, 2, 3]"]);
    script.commits("open 1 on [1, 2, 3]").append().expect(&[]);
    script.stored(&[1, 2], (0, 0)).expect(&["confirm 0"]);
    script.stored(&[1, 2], (0, 1)).expect(&["send 2 as 1.0 to [1, 2, 3]", "confirm 1", "Writable"]);
    script.commits("seal 0 at entry 2, offsets 0..2");
}

#[test]
fn a_failed_bookie_is_left_behind_and_rejoins_with_a_roll() {
    let mut script = Script::open(POLICY);
    script.append().expect(&["send 0 as 0.0 to [1, 2, 3]"]);
    script.bookies = Healthy(vec![1, 2]);
    script.ack(3, (0, 0), Stored::Unknown).append().expect(&["send 1 as 0.1 to [1, 2]"]);
    script.stored(&[1, 2], (0, 1)).expect(&["confirm 0", "confirm 1"]);
    assert_eq!(script.after(10).proposal(), None);

    script.bookies = Healthy(vec![1, 2, 3]);
    script.after(1).commits("open 1 on [1, 2, 3]").commits("seal 0 at entry 2, offsets 0..2");
}

#[test]
fn without_a_majority_the_seal_is_recorded_before_anything_is_resent() {
    let mut script = Script::open(RollPolicy { segment_bytes: 1, ..POLICY });
    script.append().append().expect(&["send 0 as 0.0 to [1, 2, 3]", "send 1 as 0.1 to [1, 2, 3]"]);
    script.commits("open 1 on [1, 2, 3]").stored(&[1, 2], (0, 0)).stored(&[1], (0, 1));
    script.ack(2, (0, 1), Stored::Unknown).ack(3, (0, 0), Stored::Unknown).expect(&["confirm 0"]);
    assert!(!script.chain.is_writable());
    // An answer that comes after the decision to seal confirms nothing.
    script.stored(&[3], (0, 1)).expect(&[]);
    script.commits("seal 0 at entry 1, offsets 0..1").expect(&["send 1 as 1.0 to [1, 2, 3]", "Writable"]);
    script.stored(&[2, 3], (1, 0)).expect(&["confirm 1"]);
}

#[test]
fn a_roll_does_not_wait_for_a_majority_that_needs_a_frozen_bookie() {
    let mut script = Script::open(POLICY);
    script.append().expect(&["send 0 as 0.0 to [1, 2, 3]"]);
    script.ack(3, (0, 0), Stored::Unknown).stored(&[1], (0, 0));
    script.bookies = Healthy(vec![1, 3]);
    script.after(1).commits("open 1 on [1, 3, 2]").expect(&[]);
    script.after(1).commits("seal 0 at entry 0, offsets 0..0").expect(&["send 0 as 1.0 to [1, 3, 2]", "Writable"]);
    script.stored(&[1, 3], (1, 0)).expect(&["confirm 0"]);
}

#[test]
fn a_roll_does_not_wait_for_the_slow_bookie_that_it_is_leaving() {
    let mut script = Script::open(POLICY);
    script.append().expect(&["send 0 as 0.0 to [1, 2, 3]"]);
    script.bookies = Healthy(vec![2, 4, 5]);
    script.ack(1, (0, 0), Stored::Unknown).stored(&[2], (0, 0));
    script.after(1).commits("open 1 on [2, 4, 5]").expect(&[]);
    script.after(1).commits("seal 0 at entry 0, offsets 0..0").expect(&["send 0 as 1.0 to [2, 4, 5]", "Writable"]);
}

#[test]
fn one_fenced_answer_stops_the_writer() {
    let mut script = Script::open(POLICY);
    script.append().expect(&["send 0 as 0.0 to [1, 2, 3]"]);
    script.ack(1, (0, 0), Stored::Fenced).append().expect(&["Stopped(Deposed)"]);
}

#[test]
fn a_writer_that_can_reach_no_majority_gives_up() {
    let mut script = Script::open(POLICY);
    script.append().expect(&["send 0 as 0.0 to [1, 2, 3]"]);
    script.bookies = Healthy(vec![1]);
    script.ack(2, (0, 0), Stored::Unknown).ack(3, (0, 0), Stored::Unknown).commits("seal 0 at entry 0, offsets 0..0");
    script.after(1).expect(&["Unwritable(Unreachable)"]);
    script.after(5).expect(&["Stopped(Stuck)"]);
}

#[test]
fn entries_that_find_no_room_are_refused_once_their_seal_is_recorded_and_no_sooner() {
    let mut script = Script::open(POLICY);
    script.append().append().expect(&["send 0 as 0.0 to [1, 2, 3]", "send 1 as 0.1 to [1, 2, 3]"]);
    script.stored(&[1, 2, 3], (0, 0)).stored(&[1], (0, 1));
    script.ack(2, (0, 1), Stored::NoRoom).ack(3, (0, 1), Stored::NoRoom).expect(&["confirm 0"]);
    script.commits("seal 0 at entry 1, offsets 0..1").expect(&["Refused"]);
    assert_eq!((script.after(60).expect(&[]).proposal(), script.chain.poll_deadline()), (None, None));
}

#[test]
fn a_segment_rolls_when_its_topic_asks_for_more_replicas() {
    let mut script = Script::open(POLICY);
    script.append().expect(&["send 0 as 0.0 to [1, 2, 3]"]).stored(&[1, 2, 3], (0, 0));
    script.bookies = Healthy(vec![1, 2, 3, 4, 5]);
    script.chain.handle_review(RollPolicy { replicas: 5, ..POLICY }, script.now);
    script.commits("open 1 on [1, 2, 3, 4, 5]").commits("seal 0 at entry 1, offsets 0..1");
}

#[test]
fn an_idle_log_ends_up_with_no_open_segment_and_no_timer() {
    let mut script = Script::open(POLICY);
    script.append().expect(&["send 0 as 0.0 to [1, 2, 3]"]).stored(&[1, 2, 3], (0, 0));
    script.after(3600).commits("open 1 on [1, 2, 3]").commits("seal 0 at entry 1, offsets 0..1");
    script.after(3600).commits("seal 1 at entry 0, offsets 1..1");
    assert_eq!((script.proposal(), script.chain.poll_deadline()), (None, None));
}

#[test]
fn closing_confirms_and_seals_everything_first() {
    let mut script = Script::open(RollPolicy { segment_bytes: 1, ..POLICY });
    script.append().expect(&["send 0 as 0.0 to [1, 2, 3]"]);
    script.chain.handle_close();
    script.commits("open 1 on [1, 2, 3]").expect(&[]);
    script.stored(&[1, 2], (0, 0)).expect(&["confirm 0", "Writable"]);
    script.commits("seal 0 at entry 1, offsets 0..1").commits("seal 1 at entry 0, offsets 1..1");
    script.expect(&["Stopped(Closed)"]);
}
