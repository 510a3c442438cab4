//! Compaction in a cluster without a store.

use tidelog_proto::{EntryId, LogKind, Offset, SegmentId, SettingsChange};

use super::storage::{HOUR, PARTITION, id, with_topic};
use super::*;
use crate::timing::READER_GRACE;
use crate::{Claim, Object, Seal, Segment, Work};

fn with_table() -> Leader {
    with_topic(SettingsChange { compact: Some(true), ..SettingsChange::default() }, None)
}

impl Leader {
    fn carriers(&self) -> Vec<SegmentId> {
        self.catalog.log(PARTITION, LogKind::Objects).map(|carrier| carrier.id).collect()
    }

    /// The command that a claim's holder sends once bookies have its object, in the carrier `id`.
    fn carried(&self, claim: &Claim, id: SegmentId) -> Command {
        let mut command = self.stored(claim, Object { size_bytes: 9, carrier: Some(id.number), ..Object::default() });
        let Command::StoreObject { carrier, .. } = &mut command else { unreachable!() };
        let seal = Some(Seal { end: EntryId(1), next_offset: Offset(9), ..Seal::default() });
        *carrier = Some(Segment { id, epoch: Epoch(0), ensemble: BOOKIES.into(), seal, sealed_at: None, object: None });
        command
    }

    fn finish_on_bookies(&mut self, work: Work) -> SegmentId {
        let claim = self.claims().remove(0);
        assert!(claim.work == work && self.catalog.is_cleared(&claim), "{claim:?}");
        self.run(self.carried(&claim, claim.carrier(0)));
        self.run(Command::EndClaim { claim: claim.id, result: Ok(Offset(10)) });
        self.wait(TICK);
        claim.carrier(0)
    }
}

#[test]
fn only_a_compacted_topic_gets_objects_on_bookies() {
    let mut leader = with_topic(SettingsChange::default(), None);
    leader.add(1);
    leader.wait(HOUR);
    assert_eq!(leader.claims(), []);

    let mut leader = with_table();
    leader.add(1);
    leader.finish_on_bookies(Work::Upload);
    let (catalog, record) = (&leader.catalog, leader.record());
    assert_eq!((catalog.compactable_end(record), catalog.tiered_end(record)), (Offset(10), Offset(0)));
    assert_eq!(catalog.tiered(), (0, 0));
}

#[test]
fn a_carrier_outlives_its_object_by_the_readers_grace() {
    let mut leader = with_table();
    leader.add(1);
    let [old, new] = [Work::Upload, Work::Compact].map(|work| leader.finish_on_bookies(work));
    leader.wait(READER_GRACE / 2);
    assert_eq!(leader.carriers(), [old, new]);
    leader.wait(READER_GRACE);
    assert_eq!(leader.carriers(), [new]);
    assert!(leader.catalog.is_segment_deleted(old) && !leader.catalog.is_segment_deleted(new));
}

#[test]
fn a_carrier_that_is_being_written_is_kept_until_its_claim_ends() {
    let mut leader = with_table();
    let before = leader.catalog.clone();
    leader.add(1);
    let claim = leader.claims().remove(0);
    let standing =
        |catalog: &Catalog| (catalog.has_begun(claim.carrier(0)), catalog.is_segment_deleted(claim.carrier(0)));
    assert_eq!([&before, &leader.catalog].map(standing), [(false, false), (true, false)]);
    leader.run(Command::EndClaim { claim: claim.id, result: Err("no room".into()) });
    leader.rejection(leader.carried(&claim, claim.carrier(0)));
    assert_eq!(standing(&leader.catalog), (true, true));
}

#[test]
fn an_object_is_recorded_only_where_its_claim_was_to_put_it() {
    let mut leader = with_table();
    leader.add(1);
    let claim = leader.claims().remove(0);
    leader.rejection(leader.stored(&claim, Object::default()));
    leader.rejection(leader.carried(&claim, SegmentId { number: 0, ..claim.carrier(0) }));
    let (id, epoch) = (claim.carrier(0), leader.record().epoch);
    leader.rejection(Command::OpenSegment { id, epoch, ensemble: BOOKIES.into() });
}

#[test]
fn objects_leave_the_bookies_once_there_is_a_store() {
    let mut leader = with_table();
    leader.add(1);
    leader.run(Command::SetStore { url: "s3://bucket".into() });
    leader.finish_on_bookies(Work::Upload);
    let claim = leader.claims().remove(0);
    assert!(claim.work == Work::Transfer && !leader.catalog.is_cleared(&claim), "{claim:?}");
    leader.rejection(leader.carried(&claim, claim.carrier(0)));
    leader.run(leader.stored(&claim, Object::default()));
    leader.wait(TICK);
    leader.wait(2 * READER_GRACE);
    assert!(leader.catalog.segment(id(0)).unwrap().is_tiered() && leader.carriers().is_empty());
}
