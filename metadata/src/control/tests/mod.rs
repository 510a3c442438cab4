mod carriers;
mod commands;
mod deferrals;
mod deletions;
mod filters;
mod groups;
mod growth;
mod kafka;
mod liveness;
mod manifests;
mod ownership;
mod releases;
mod storage;
mod tokens;
mod transactions;

use std::collections::BTreeMap;

use tidelog_proto::{Release, TopicSettings};

use super::*;
use crate::wire::pb;
use crate::{Counters, NodeRole, Registration, Report};

const TICK: Duration = Duration::from_millis(100);
const BOOKIES: [NodeId; 3] = [NodeId(101), NodeId(102), NodeId(103)];

/// A leader without Raft: each round's draft becomes the catalog.
struct Leader {
    catalog: Catalog,
    controller: Controller,
    health: BTreeMap<NodeId, Health>,
    now: Instant,
    time: Timestamp,
}

fn registration(id: NodeId, role: NodeRole) -> Registration {
    let address = format!("node-{}:7650", id.0);
    Registration {
        id,
        role,
        client_address: address.clone(),
        address,
        kafka_address: String::new(),
        release: Release::current(),
        zone: String::new(),
    }
}

fn create(name: &str, partitions: u32) -> Command {
    let settings = TopicSettings { partitions, ..TopicSettings::default() };
    Command::CreateTopic { name: name.to_owned(), settings, token: 1, kafka: Default::default() }
}

impl Leader {
    /// With three bookies, and brokers whose ids count from 1.
    fn with_brokers(brokers: u64) -> Self {
        let now = Instant::now();
        let mut leader = Self {
            catalog: Catalog::default(),
            controller: Controller::new(now),
            health: BTreeMap::new(),
            now,
            time: Timestamp(0),
        };
        leader.catalog.apply(Change::Counters(Counters { format: Release::FORMAT, ..Counters::default() }));
        BOOKIES.into_iter().for_each(|id| leader.hear(registration(id, NodeRole::Bookie)));
        (1..=brokers).for_each(|id| leader.hear(registration(NodeId(id), NodeRole::Broker)));
        leader
    }

    fn round(&mut self, periodic: bool, commands: Vec<Command>) -> Vec<Verdict> {
        let before = self.catalog.clone();
        let round = Round {
            now: self.now,
            time: self.time,
            periodic,
            health: self.health.clone().into_iter().collect(),
            commands,
        };
        let verdicts = self.controller.decide(&mut self.catalog, round);
        self.catalog.version += u64::from(self.catalog != before);
        verdicts
    }

    fn hear(&mut self, node: Registration) {
        self.health.insert(node.id, Health::Up(node, Report { writable: true, ..Report::default() }));
        self.round(false, Vec::new());
    }

    fn lose(&mut self, id: NodeId) {
        self.health.insert(id, Health::Down { since: self.now });
        self.round(false, Vec::new());
    }

    fn wait(&mut self, duration: Duration) {
        self.now += duration;
        self.time = self.time.plus(duration);
        self.round(true, Vec::new());
    }

    /// Runs a command that must succeed, and checks that it survives the wire, and that its repeat succeeds too and
    /// changes nothing.
    #[track_caller]
    fn run(&mut self, command: Command) {
        assert_eq!(Command::try_from(pb::Command::from(command.clone())).as_ref(), Ok(&command));
        assert_eq!(self.round(false, vec![command.clone()]), [Ok(Outcome::Done)]);
        let version = self.catalog.version;
        assert_eq!(self.round(false, vec![command]), [Ok(Outcome::Done)]);
        assert_eq!(self.catalog.version, version, "a repeat changes nothing");
    }

    /// Runs a command that must be refused and change nothing.
    #[track_caller]
    fn refusal(&mut self, command: Command) -> Refusal {
        let version = self.catalog.version;
        let refusal = self.round(false, vec![command]).remove(0).unwrap_err();
        assert_eq!(self.catalog.version, version, "a refusal changes nothing");
        refusal
    }

    #[track_caller]
    fn rejection(&mut self, command: Command) -> Error {
        match self.refusal(command) {
            Refusal::Rejected(error) => error,
            Refusal::Deposed => panic!("the command is refused as deposed"),
        }
    }
}
