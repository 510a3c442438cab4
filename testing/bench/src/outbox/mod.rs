//! The runs of the outbox relay, between PostgreSQL and a cluster on loopback.

mod chaos;
mod speed;

use std::process::Command;

use serde_json::json;
use tidelog_harness::{Cluster, Postgres, run};

pub(crate) use self::chaos::OutboxChaos;
pub(crate) use self::speed::OutboxSpeed;
use crate::rig::NODES_OF_A_ROLE;

const MODES: [&str; 2] = ["poll", "cdc"];
const TOPIC: &str = "orders";

/// A database with an outbox, and a cluster with its topic.
struct Stage {
    mode: String,
    postgres: Postgres,
    cluster: Cluster,
}

impl Stage {
    fn start(mode: &str) -> Self {
        let cluster = Cluster::start(NODES_OF_A_ROLE, NODES_OF_A_ROLE, NODES_OF_A_ROLE);
        cluster.create_topic(TOPIC, json!({"partitions": 6}));
        let stage = Self { mode: mode.to_owned(), postgres: Postgres::start(), cluster };
        run(stage.relay().arg("init")).success();
        stage
    }

    fn relay(&self) -> Command {
        self.cluster.cli(&["relay", "--postgres", &self.postgres.url(), "--mode", &self.mode, "--wait", "1h"])
    }
}
