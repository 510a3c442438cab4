//! The planner's decisions, without a runtime.

use std::cell::Cell;
use std::sync::Arc;

use tidelog_metadata::{Catalog, Change, Node, Seal};
use tidelog_proto::Epoch;

use super::planner::SEAL_GRACE;
use super::*;
use crate::placement::tests::bookie;
use crate::store::tests::segment;
use crate::timing;

const END: EntryId = EntryId(9);
const CATCH_UP: Option<Duty> = Some(Duty::CatchUp { end: END });

fn lose_3() -> Change {
    Change::Node(Node { up: false, lost: true, ..bookie(3, "c") })
}

fn sealed(partition: u64, ensemble: [u64; 3]) -> Segment {
    let seal = Some(Seal { end: END, ..Seal::default() });
    Segment {
        id: segment(partition),
        epoch: Epoch(1),
        ensemble: ensemble.map(NodeId).into(),
        seal,
        sealed_at: None,
        object: None,
    }
}

fn replace_3(rank: u32) -> Option<Duty> {
    Some(Duty::Join { vacancy: Vacancy::Of(NodeId(3)), end: END, rank })
}

/// One bookie's planner. Bookies 1 to 3 are in zones a to c; 4 is the first choice to replace 3, and 5 the second.
struct Scene {
    planner: Planner,
    catalog: Catalog,
    local: Cell<Local>,
    now: Instant,
}

impl Scene {
    fn new(me: u64, local: Local, changes: impl IntoIterator<Item = Change>) -> Self {
        let (mut catalog, now) = (Catalog::default(), Instant::now());
        let nodes = (1..).zip(["a", "b", "c", "c", "a"]).map(|(id, zone)| Change::Node(bookie(id, zone)));
        nodes.chain(changes).for_each(|change| catalog.apply(change));
        let planner = Planner::new(NodeId(me), Arc::new(catalog.clone()), &|_: &_| local, now);
        Self { planner, catalog, local: local.into(), now }
    }

    fn change(&mut self, change: Change) {
        self.catalog.apply(change);
        self.planner.handle_catalog(Arc::new(self.catalog.clone()), &|_: &_| self.local.get(), self.now);
    }

    fn job_after(&mut self, wait: Duration) -> Option<Duty> {
        self.now += wait;
        self.planner.poll_job(&|_: &_| self.local.get(), self.now).map(|(_, duty)| duty)
    }

    fn finish(&mut self, local: Local) {
        self.planner.handle_done(segment(1), &|_: &_| local, self.now);
        self.local.set(local);
    }
}

#[test]
fn a_short_copy_is_missing_from_the_start_until_it_is_pulled() {
    let mut scene = Scene::new(1, Local::Nothing, [Change::Segment(sealed(1, [1, 2, 3]))]);
    assert_eq!(scene.planner.missing_copies(), 1);
    assert_eq!([scene.job_after(Duration::ZERO), scene.job_after(timing::STEP_IN_AFTER)], [CATCH_UP, None]);
    scene.finish(Local::Incomplete);
    assert_eq!([scene.job_after(Duration::ZERO), scene.job_after(SEAL_GRACE)], [None, CATCH_UP]);
    assert_eq!(scene.planner.missing_copies(), 1);
    scene.finish(Local::Complete);
    assert_eq!((scene.planner.missing_copies(), scene.planner.has_work()), (0, false));
}

#[test]
fn appends_that_arrive_just_after_the_seal_cause_no_repair() {
    let mut scene = Scene::new(1, Local::Incomplete, []);
    scene.change(Change::Segment(sealed(1, [1, 2, 3])));
    assert_eq!((scene.job_after(SEAL_GRACE / 2), scene.planner.missing_copies()), (None, 0));
    scene.local.set(Local::Complete);
    assert_eq!((scene.job_after(SEAL_GRACE), scene.planner.has_work()), (None, false));
}

#[test]
fn damage_counts_as_missing_even_just_after_the_seal() {
    let mut scene = Scene::new(1, Local::Incomplete, []);
    scene.change(Change::Segment(sealed(1, [1, 2, 3])));
    scene.planner.review(segment(1), &|_: &_| Local::Incomplete, scene.now);
    assert_eq!(scene.planner.missing_copies(), 1);
}

#[test]
fn an_open_segment_is_mended_but_no_member_of_it_is_replaced() {
    let open = || [Change::Segment(Segment { seal: None, ..sealed(1, [1, 2, 3]) }), lose_3()];
    assert_eq!(Scene::new(1, Local::Incomplete, open()).job_after(Duration::ZERO), Some(Duty::Mend));
    assert!(!Scene::new(4, Local::Complete, open()).planner.has_work());
}

#[test]
fn the_bookie_in_the_free_zone_replaces_and_the_next_steps_in_only_after_a_stall() {
    let changes = || [Change::Segment(sealed(1, [1, 2, 3])), Change::Segment(sealed(2, [1, 2, 3])), lose_3()];
    assert_eq!(Scene::new(4, Local::Nothing, changes()).job_after(Duration::ZERO), replace_3(0));

    let mut second = Scene::new(5, Local::Nothing, changes());
    assert_eq!(second.job_after(timing::STEP_IN_AFTER / 2), None);
    second.change(Change::Segment(sealed(2, [1, 2, 4])));
    assert_eq!(
        [second.job_after(timing::STEP_IN_AFTER / 2), second.job_after(timing::STEP_IN_AFTER / 2)],
        [None, replace_3(1)]
    );
}

#[test]
fn a_full_first_choice_is_passed_over_at_once() {
    let mut scene = Scene::new(5, Local::Nothing, [Change::Segment(sealed(1, [1, 2, 3])), lose_3()]);
    scene.change(Change::Node(Node { writable: false, ..bookie(4, "c") }));
    assert_eq!(scene.job_after(Duration::ZERO), replace_3(0));
}

#[test]
fn the_work_spreads_over_equal_bookies() {
    let scene = Scene::new(1, Local::Nothing, [lose_3(), Change::Node(bookie(5, "c"))]);
    let first = |partition| duty::successors(&scene.catalog, &sealed(partition, [1, 2, 3]), Vacancy::Of(NodeId(3)))[0];
    let share = (1..=1000).filter(|partition| first(*partition) == NodeId(4)).count();
    assert!((400..600).contains(&share), "{share}");
}

#[test]
fn a_copy_is_kept_for_as_long_as_its_proposal_may_commit() {
    let mut scene = Scene::new(4, Local::Nothing, [Change::Segment(sealed(1, [1, 2, 3])), lose_3()]);
    assert_eq!(scene.job_after(Duration::ZERO), replace_3(0));
    scene.finish(Local::Complete);
    scene.change(Change::Node(bookie(3, "c")));
    assert_eq!(scene.job_after(timing::RELEASE_AFTER * 100), None);
    scene.change(Change::Segment(sealed(1, [1, 2, 5])));
    assert_eq!([scene.job_after(Duration::ZERO), scene.job_after(timing::RELEASE_AFTER)], [None, Some(Duty::Release)]);
}

#[test]
fn a_part_is_kept_across_a_restart_and_dropped_by_a_bookie_that_is_full() {
    let down = Change::Node(Node { up: false, ..bookie(4, "c") });
    let mut scene = Scene::new(4, Local::Incomplete, [Change::Segment(sealed(1, [1, 2, 3])), lose_3(), down]);
    assert_eq!(scene.job_after(timing::RELEASE_AFTER), None);
    scene.change(Change::Node(Node { writable: false, ..bookie(4, "c") }));
    assert_eq!(scene.job_after(timing::RELEASE_AFTER), Some(Duty::Release));
}
