use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const SESSION: Duration = Duration::from_secs(10);
const REBALANCE: Duration = Duration::from_secs(60);

type Pending<T> = oneshot::Receiver<Result<T, ResponseError>>;

/// A group, its clock, and the roster that its driver has recorded.
struct Driver {
    group: Classic,
    now: Instant,
    recorded: Roster,
}

fn caller(id: u64) -> Caller {
    Caller { id: MemberId(id), instance: String::new() }
}

/// With a consumer's subscription to one topic under each protocol.
fn seat(instance: &str, protocols: &[&str], topic: u8) -> Seat {
    let subscription = Bytes::from(vec![0, 0, 0, 0, 0, 1, 0, 1, topic, 0, 0, 0, 0]);
    Seat {
        instance: instance.to_owned(),
        session_timeout: SESSION,
        rebalance_timeout: REBALANCE,
        protocols: protocols.iter().map(|name| (name.to_string(), subscription.clone())).collect(),
        ..Seat::default()
    }
}

fn plain() -> Seat {
    seat("", &["range"], b't')
}

#[track_caller]
fn answered<T>(mut pending: Pending<T>) -> Result<T, ResponseError> {
    pending.try_recv().expect("it has no answer yet")
}

impl Driver {
    /// Members 1, 2 and so on in generation 1, led by the first.
    fn stable(seats: impl IntoIterator<Item = Seat>) -> Self {
        let now = Instant::now();
        let mut driver = Self { group: Classic::new(Roster::default(), now), now, recorded: Roster::default() };
        (1..).zip(seats).for_each(|(id, seat)| drop(driver.join(Identity::New(MemberId(id)), seat)));
        driver.wait(GATHERING);
        drop(driver.sync(1, 1));
        driver
    }

    fn ask<T>(&mut self, handle: impl FnOnce(&mut Classic, Answer<T>, Instant)) -> Pending<T> {
        let (answer, pending) = oneshot::channel();
        handle(&mut self.group, answer, self.now);
        self.settle();
        pending
    }

    fn settle(&mut self) {
        self.recorded = self.group.poll_roster().unwrap_or_else(|| self.recorded.clone());
        self.group.poll_replies().into_iter().for_each(|reply| reply());
    }

    fn join(&mut self, identity: Identity, seat: Seat) -> Pending<Joined> {
        let join =
            Join { identity, protocol_type: consumer::PROTOCOL_TYPE.to_owned(), seat, may_skip_assigning: false };
        self.ask(|group, answer, now| group.handle_join(join, answer, now))
    }

    fn rejoin(&mut self, id: u64) -> Pending<Joined> {
        self.join(Identity::Known(MemberId(id)), plain())
    }

    /// As the leader, it assigns each member its id and the generation.
    fn sync(&mut self, id: u64, generation: i32) -> Pending<Bytes> {
        let assignments = self.group.members.keys().map(|id| (*id, format!("{}@{generation}", id.0).into())).collect();
        self.ask(|group, answer, now| group.handle_sync((caller(id), generation), assignments, answer, now))
    }

    fn heartbeat(&mut self, caller: Caller, generation: i32) -> Result<(), ResponseError> {
        answered(self.ask(|group, answer, now| group.handle_heartbeat((caller, generation), answer, now)))
    }

    fn leave(&mut self, caller: Caller) -> Result<(), ResponseError> {
        answered(self.ask(|group, answer, now| group.handle_leave(caller, answer, now)))
    }

    fn wait(&mut self, duration: Duration) {
        let until = self.now + duration;
        while let Some(due) = self.group.poll_timeout().filter(|due| *due <= until) {
            self.now = due.max(self.now);
            self.group.handle_timeout(self.now);
            assert!(self.group.poll_timeout().is_none_or(|next| next > self.now), "its driver would spin");
            self.settle();
        }
        self.now = until;
    }

    /// Time passes while one member keeps its session alive.
    fn wait_beating(&mut self, seconds: u64, id: u64, generation: i32) {
        for _ in 0..seconds {
            let _whatever_it_is_told = self.heartbeat(caller(id), generation);
            self.wait(Duration::from_secs(1));
        }
    }

    fn lose_coordinator(&mut self) {
        self.group = Classic::new(self.recorded.clone(), self.now);
    }

    /// The recorded generation, and who may commit in it.
    fn may_commit(&self) -> (i32, Vec<u64>) {
        (self.recorded.generation, self.recorded.seats.keys().map(|id| id.0).collect())
    }
}

#[test]
fn members_that_start_together_form_one_generation_with_the_protocol_that_most_prefer() {
    let mut driver = Driver::stable([]);
    let preferences = [&["sticky", "range", "own"][..], &["range", "sticky"], &["other", "range", "sticky"]];
    let joins = [0, 1, 2].map(|place| {
        driver.wait(GATHERING / 2);
        driver.join(Identity::New(MemberId(place as u64 + 1)), seat("", preferences[place], b't'))
    });
    assert_eq!(
        answered(driver.join(Identity::New(MemberId(4)), seat("", &["own"], b't'))),
        Err(InconsistentGroupProtocol)
    );
    driver.wait(GATHERING);
    let joined = joins.map(|pending| answered(pending).unwrap());
    assert!(joined.iter().all(|it| (it.generation, &*it.protocol, it.leader) == (1, "range", MemberId(1))));
    assert_eq!(joined.map(|it| it.members.len()), [3, 0, 0]);

    let early = driver.sync(2, 1);
    assert!(early.is_empty() && driver.recorded.seats.is_empty());
    assert_eq!([driver.sync(1, 1), early, driver.sync(3, 1)].map(|it| answered(it).unwrap()), ["1@1", "2@1", "3@1"]);
    assert_eq!(driver.may_commit(), (1, vec![1, 2, 3]));
}

#[test]
fn an_offered_id_makes_no_member_until_it_is_used_and_no_other_id_is_taken() {
    let mut driver = Driver::stable([plain()]);
    for id in [7, 8] {
        assert_eq!(
            answered(driver.join(Identity::Offered(MemberId(id)), plain())),
            Err(ResponseError::MemberIdRequired)
        );
    }
    assert_eq!((answered(driver.rejoin(9)), driver.heartbeat(caller(1), 1)), (Err(UnknownMemberId), Ok(())));
    assert!(driver.rejoin(8).is_empty());
    driver.wait_beating(SESSION.as_secs(), 1, 1);
    assert_eq!(answered(driver.rejoin(7)), Err(UnknownMemberId));
    assert_eq!(answered(driver.rejoin(1)).unwrap().members.len(), 2);
}

#[test]
fn a_member_may_commit_through_a_rebalance_until_its_partitions_are_given_away() {
    let mut driver = Driver::stable([plain(), plain()]);
    let newcomer = driver.join(Identity::New(MemberId(3)), plain());
    assert_eq!(driver.heartbeat(caller(1), 1), Err(RebalanceInProgress));
    drop([driver.rejoin(1), driver.rejoin(2)]);
    assert_eq!((answered(newcomer).unwrap().generation, driver.may_commit()), (2, (1, vec![1, 2])));
    drop(driver.sync(1, 2));
    assert_eq!((driver.heartbeat(caller(2), 1), driver.may_commit()), (Err(IllegalGeneration), (2, vec![1, 2, 3])));
}

#[test]
fn a_member_that_is_silent_or_holds_a_round_up_is_fenced() {
    let mut silent = Driver::stable([plain(), plain()]);
    silent.wait_beating(SESSION.as_secs(), 1, 1);
    assert_eq!((silent.heartbeat(caller(2), 1), silent.may_commit()), (Err(UnknownMemberId), (1, vec![1])));

    let mut busy = Driver::stable([plain(), plain()]);
    let waiting = busy.rejoin(1);
    busy.wait_beating(REBALANCE.as_secs(), 2, 1);
    assert_eq!((answered(waiting).unwrap().members.len(), busy.may_commit()), (1, (1, vec![1])));

    let mut never_assigns = Driver::stable([plain(), plain()]);
    drop([never_assigns.rejoin(1), never_assigns.rejoin(2)]);
    let waiting = never_assigns.sync(2, 2);
    never_assigns.wait_beating(REBALANCE.as_secs(), 1, 2);
    assert_eq!((answered(waiting), never_assigns.may_commit()), (Err(RebalanceInProgress), (1, vec![2])));
}

#[test]
fn a_new_coordinator_rebalances_only_if_the_last_one_was_about_to() {
    let mut driver = Driver::stable([plain(), plain()]);
    driver.lose_coordinator();
    assert_eq!((driver.heartbeat(caller(2), 1), answered(driver.sync(2, 1))), (Ok(()), Ok("2@1".into())));

    drop([driver.rejoin(1), driver.rejoin(2)]);
    driver.lose_coordinator();
    assert_eq!(answered(driver.sync(1, 2)), Err(RebalanceInProgress));

    assert_eq!(driver.leave(caller(1)), Ok(()));
    driver.lose_coordinator();
    assert_eq!(driver.heartbeat(caller(2), 1), Err(RebalanceInProgress));
}

#[test]
fn a_static_member_restarts_without_a_rebalance_unless_it_asks_for_other_topics() {
    let mut driver = Driver::stable([seat("a", &["range"], b't'), plain()]);
    let as_a = |id| Caller { instance: "a".to_owned(), ..caller(id) };
    let joined = answered(driver.join(Identity::New(MemberId(5)), seat("a", &["range"], b't'))).unwrap();
    assert!(joined.generation == 1 && joined.leader != joined.id);
    assert_eq!((answered(driver.sync(5, 1)), driver.may_commit()), (Ok("1@1".into()), (1, vec![2, 5])));
    assert_eq!([driver.heartbeat(as_a(1), 1), driver.heartbeat(caller(2), 1)], [Err(FencedInstanceId), Ok(())]);

    let waiting = driver.join(Identity::New(MemberId(6)), seat("a", &["range"], b'u'));
    assert_eq!(driver.heartbeat(caller(2), 1), Err(RebalanceInProgress));
    assert_eq!((driver.leave(as_a(0)), answered(waiting)), (Ok(()), Err(UnknownMemberId)));
}

#[test]
fn a_group_cannot_outgrow_its_roster() {
    let mut driver = Driver::stable([plain()]);
    let large = Seat { protocols: vec![("range".to_owned(), vec![0; Roster::MOST_BYTES / 3].into())], ..plain() };
    assert!(driver.join(Identity::New(MemberId(2)), large.clone()).is_empty());
    assert_eq!(answered(driver.join(Identity::New(MemberId(3)), large)), Err(GroupMaxSizeReached));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn whatever_members_do_an_assignment_is_recorded_before_it_is_told_and_silence_empties_the_group(
        steps in proptest::collection::vec((0..9, 0..8usize, 0..4usize), 0..120),
    ) {
        let mut driver = Driver::stable([]);
        let (mut joins, mut syncs) = (Vec::new(), Vec::new());
        for (fresh, (step, who, variant)) in (1..).zip(steps) {
            let id = driver.group.members.keys().chain(driver.group.offers.keys()).nth(who % 4).map_or(0, |id| id.0);
            let protocols = [&["range"][..], &["sticky", "range"], &["sticky"], &["range"]][variant];
            let seat = seat(["", "", "a", "b"][who / 2], protocols, variant as u8);
            let generation = driver.group.generation + [0, 0, 1, -1][variant];
            match step {
                0 => joins.push(driver.join(Identity::New(MemberId(fresh)), seat)),
                1 => joins.push(driver.join(Identity::Offered(MemberId(fresh)), seat)),
                2 => joins.push(driver.join(Identity::Known(MemberId(id)), seat)),
                3 | 4 => syncs.push((MemberId(id), driver.sync(id, generation))),
                5 => drop(driver.heartbeat(caller(id), generation)),
                6 if variant == 0 => drop(driver.leave(caller(id))),
                7 if variant == 0 => driver.lose_coordinator(),
                _ => driver.wait([GATHERING, GATHERING, SESSION / 2, REBALANCE][variant]),
            }
            for (id, pending) in &mut syncs {
                if let Ok(Ok(assignment)) = pending.try_recv() {
                    prop_assert_eq!(&driver.recorded.seats[id].assignment, &assignment);
                    let generation = format!("@{}", driver.recorded.generation);
                    prop_assert!(assignment.ends_with(generation.as_bytes()));
                }
            }
            prop_assert!(driver.recorded.seats.keys().all(|id| driver.group.members.contains_key(id)));
        }
        driver.wait(3 * REBALANCE);
        prop_assert!(driver.group.poll_timeout().is_none() && driver.recorded.seats.is_empty());
        prop_assert!(joins.iter_mut().all(|join| join.try_recv().err() != Some(oneshot::error::TryRecvError::Empty)));
    }
}
