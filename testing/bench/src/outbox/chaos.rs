//! `tidelog-bench outbox-chaos`: the shop of `examples/orders` takes orders while all that lies between it and its
//! invoices gets kill -9 at random. Then orders, log and invoices must agree.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};
use tidelog_env::Env;
use tidelog_harness::{Process, run, wait_until};

use super::{MODES, Stage, TOPIC};
use crate::report::Report;

const SCHEMA: &str = include_str!("../../../../examples/orders/schema.sql");

const BILLING: [&str; 3] = ["billing", "--instance", "billing-1"];

#[derive(Args)]
pub(crate) struct OutboxChaos {
    /// How many orders 8 writers try; every tenth is rolled back
    #[arg(long, value_name = "N", default_value = "100000")]
    orders: u64,
    /// The most orders a second; fewer mean more kills
    #[arg(long, value_name = "N", default_value = "1000")]
    rate: u16,
    /// The relay's modes, each of which gets a run
    #[arg(long, value_delimiter = ',', value_parser = MODES, default_values = MODES)]
    mode: Vec<String>,
    /// Chooses the kills, their order and the pauses between them [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Victim {
    Relay,
    Billing,
    Broker,
    Postgres,
}

#[derive(Serialize)]
pub(crate) struct Results {
    seed: u64,
    orders_tried: u64,
    runs: Vec<Run>,
}

#[derive(Serialize)]
struct Run {
    mode: String,
    kills: BTreeMap<Victim, u32>,
    orders: u64,
    messages: u64,
    invoices: u64,
    /// Those with no invoice, several, or one of another amount, and invoices for no order.
    wrongly_billed: u64,
    /// Messages that are not the next of their customer.
    out_of_turn: u64,
}

impl OutboxChaos {
    /// `example` is the program `orders`.
    pub(crate) fn run(self, example: &Path) -> anyhow::Result<Results> {
        ensure!(example.is_file(), "there is no program {}; build the package `orders`", example.display());
        let seed = self.seed.unwrap_or_else(|| Env::real().random.next_u64());
        let run = |mode: &String| {
            eprintln!("running the mode {mode} with --seed {seed}");
            self.run_mode(&Stage::start(mode), example, &mut StdRng::seed_from_u64(seed))
        };
        Ok(Results { seed, orders_tried: self.orders, runs: self.mode.iter().map(run).collect::<Result<_, _>>()? })
    }

    fn run_mode(&self, stage: &Stage, example: &Path, random: &mut StdRng) -> anyhow::Result<Run> {
        let Stage { postgres, cluster, .. } = stage;
        postgres.connect().run(SCHEMA);
        let service = |arguments: &[&str]| {
            let mut command = Command::new(example);
            command.args(["--postgres", &postgres.url(), "--server", &cluster.servers().join(",")]);
            Process::start(command.args(arguments))
        };
        let (mut relay, mut billing) = (Process::start(&mut stage.relay()), service(&BILLING));
        let mut shop = service(&["shop", "--orders", &self.orders.to_string(), "--rate", &self.rate.to_string()]);

        let (mut deck, mut kills) = (Vec::new(), BTreeMap::new());
        loop {
            pause(random);
            if !shop.is_running() {
                break;
            }
            // From a deck, so that a short run kills each of them too.
            if deck.is_empty() {
                deck = vec![Victim::Relay, Victim::Billing, Victim::Broker, Victim::Postgres];
                deck.shuffle(random);
            }
            let victims = deck.split_off(deck.len().saturating_sub(random.random_range(1..=2)));
            let broker = &cluster.brokers[random.random_range(0..cluster.brokers.len())];
            for victim in &victims {
                *kills.entry(*victim).or_default() += 1;
                match victim {
                    Victim::Relay => kill(&mut relay)?,
                    Victim::Billing => kill(&mut billing)?,
                    Victim::Broker => broker.kill(),
                    Victim::Postgres => postgres.kill(),
                }
            }
            pause(random);
            for victim in &victims {
                match victim {
                    Victim::Relay => relay = Process::start(&mut stage.relay()),
                    Victim::Billing => billing = service(&BILLING),
                    Victim::Broker => broker.restart(),
                    Victim::Postgres => postgres.restart(),
                }
            }
        }
        shop.wait().success();

        let sql = postgres.connect();
        wait_until("the relay and billing to catch up", || {
            assert!(relay.is_running() && billing.is_running(), "{}\n{}", relay.stderr(), billing.stderr());
            sql.value("SELECT count(*) FROM tidelog_outbox") == "0"
                && cluster.broker().get("/v1/groups/billing").json(200)["lag"] == 0
        });
        let count = |rows: &str| sql.value(&format!("SELECT count(*) FROM {rows}")).parse();
        let billed = "(SELECT order_id AS id, count(*), sum(cents) FROM invoices GROUP BY 1) billed";
        let wrong = format!("orders FULL JOIN {billed} USING (id) WHERE (count = 1 AND sum = cents) IS NOT TRUE");
        let (messages, out_of_turn) = read_log(stage)?;
        let (orders, invoices, wrongly_billed) = (count("orders")?, count("invoices")?, count(&wrong)?);
        Ok(Run { mode: stage.mode.clone(), kills, orders, messages, invoices, wrongly_billed, out_of_turn })
    }
}

fn pause(random: &mut StdRng) {
    std::thread::sleep(Duration::from_millis(random.random_range(0..1000)));
}

fn kill(process: &mut Process) -> anyhow::Result<()> {
    ensure!(process.is_running(), "a process has ended by itself:\n{}", process.stderr());
    process.signal(rustix::process::Signal::KILL);
    process.wait();
    Ok(())
}

/// How many messages the topic has, and how many of them are out of turn. A repeat is.
fn read_log(stage: &Stage) -> anyhow::Result<(u64, u64)> {
    #[derive(Deserialize)]
    struct Placed {
        customer: u64,
        nth: u64,
    }
    let (mut latest, mut messages, mut out_of_turn) = (BTreeMap::new(), 0, 0);
    for body in run(&mut stage.cluster.cli(&["consume", TOPIC, "--until-end"])).success().text().lines() {
        let Placed { customer, nth } = serde_json::from_str(body).context("a message is no order")?;
        messages += 1;
        out_of_turn += u64::from(latest.insert(customer, nth).unwrap_or(0) + 1 != nth);
    }
    Ok((messages, out_of_turn))
}

impl Report for Results {
    fn broken_promise(&self) -> Option<String> {
        let committed = self.orders_tried - self.orders_tried / 10;
        let broken = self.runs.iter().find(|run| {
            [run.orders, run.messages, run.invoices] != [committed; 3] || run.wrongly_billed + run.out_of_turn > 0
        })?;
        Some(format!("in the mode {}, orders, messages and invoices do not agree", broken.mode))
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} orders tried, seed {}", self.orders_tried, self.seed)?;
        for Run { mode, kills, orders, messages, invoices, wrongly_billed, out_of_turn } in &self.runs {
            writeln!(f, "\n\nmode              {mode}")?;
            writeln!(f, "kills             {kills:?}")?;
            writeln!(f, "committed orders  {orders}")?;
            writeln!(f, "messages          {messages}, of which {out_of_turn} are out of turn")?;
            write!(f, "invoices          {invoices}, and {wrongly_billed} orders are wrongly billed")?;
        }
        Ok(())
    }
}
