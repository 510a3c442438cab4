//! `tidelog relay` between a real PostgreSQL and a real broker.

/// Makes a test for each mode of functions that take the mode.
macro_rules! in_both_modes {
    ($($test:ident),* $(,)?) => {
        mod poll { $(#[test] fn $test() { super::$test("poll") })* }
        mod cdc { $(#[test] fn $test() { super::$test("cdc") })* }
    };
}

mod aside;
mod capture;
mod delivery;
mod encodings;
mod login;
mod outages;
mod restores;
mod setup;
mod upgrade;

use std::process::Command;

use serde_json::Value;

use crate::harness::{Cluster, Output, Postgres, Process, Sql, run};

/// A database with an outbox, and a broker with the topic `orders`, of one partition.
struct Shop {
    mode: &'static str,
    /// Of the database that the commands are given.
    url: String,
    sql: Sql,
    postgres: Postgres,
    cluster: Cluster,
}

impl Shop {
    fn open(mode: &'static str) -> Self {
        let shop = Self::without_outbox(mode, Cluster::dev());
        shop.run(&["init"]).success();
        shop
    }

    fn without_outbox(mode: &'static str, cluster: Cluster) -> Self {
        Self::between(Postgres::start(), cluster, mode)
    }

    /// It has no outbox yet.
    fn with_two_phase_commit(mode: &'static str) -> Self {
        let postgres = Postgres::plan();
        postgres.configure("wal_level = logical\nmax_prepared_transactions = 2");
        postgres.restart();
        Self::between(postgres, Cluster::dev(), mode)
    }

    fn between(postgres: Postgres, cluster: Cluster, mode: &'static str) -> Self {
        cluster.create_topic("orders", r#"{"replicas": 1}"#);
        Self { mode, url: postgres.url(), sql: postgres.connect(), postgres, cluster }
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.cluster.cli(&[&["relay"], arguments].concat());
        command.envs([("TIDELOG_POSTGRES", self.url.as_str()), ("TIDELOG_MODE", self.mode)]);
        command
    }

    fn run(&self, arguments: &[&str]) -> Output {
        run(&mut self.command(arguments))
    }

    /// Starts a relay, and waits until it logs `words`.
    fn start(&self, arguments: &[&str], words: &str) -> Process {
        let mut relay = Process::start(self.command(arguments).arg("--exit-with-stdin"));
        relay.wait_for_stderr(words);
        relay
    }

    /// A relay that works, and in the mode `cdc` follows its slot.
    fn relay(&self) -> Process {
        let relay = self.start(&[], "relaying");
        if self.mode == "cdc" {
            self.sql.wait_until("EXISTS (SELECT FROM pg_replication_slots WHERE active)");
        }
        relay
    }

    /// Kills PostgreSQL and starts it again.
    fn crash_postgres(&mut self) {
        self.while_postgres_is_down(|| {});
    }

    fn while_postgres_is_down(&mut self, act: impl FnOnce()) {
        self.postgres.kill();
        act();
        self.postgres.restart();
        self.sql = self.postgres.connect();
    }

    fn wait_drained(&self) {
        self.sql.wait_until("NOT EXISTS (SELECT FROM tidelog_outbox)");
    }

    fn messages(&self, topic: &str) -> Vec<Value> {
        let printed = run(&mut self.cluster.cli(&["consume", topic, "--until-end", "--json"])).success();
        printed.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The bodies in `orders` once the outbox is empty, with spaces between them.
    fn published(&self) -> String {
        self.wait_drained();
        let printed = run(&mut self.cluster.cli(&["consume", "orders", "--until-end"])).success();
        printed.text().lines().collect::<Vec<_>>().join(" ")
    }
}

/// The statement that adds a row for `orders` for each of `bodies`. A body's first letter is its key.
fn insert(bodies: &str) -> String {
    let rows: Vec<_> = bodies.split(' ').map(|body| format!("('orders', '{}', '{body}')", &body[..1])).collect();
    format!("INSERT INTO tidelog_outbox (topic, key, body) VALUES {};", rows.join(", "))
}

/// The statement that adds rows with the bodies 1 to `count`, all of one key.
fn insert_numbers(count: u32) -> String {
    format!("INSERT INTO tidelog_outbox (topic, key, body) SELECT 'orders', 'n', generate_series(1, {count});")
}

fn numbers(count: u32) -> String {
    (1..=count).map(|number| number.to_string()).collect::<Vec<_>>().join(" ")
}
