//! A bank of 100 accounts, while tellers, brokers and bookies are killed. It needs the binary that
//! `cargo test --workspace` builds.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking, and so do its helpers")]

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};
use tidelog_harness::{Cluster, Process, run, wait_for, wait_until};

const ACCOUNTS: u64 = 100;
const ROUNDS: u64 = 9;
const EACH_ROUND: u64 = 200;
const TELLERS: &str = "/v1/topics/transfers/subscriptions/tellers";

/// The accounts, and the amount.
fn transfer(id: u64) -> (u64, u64, i64) {
    let from = id * 37 % ACCOUNTS;
    (from, (from + 1 + id * id % (ACCOUNTS - 1)) % ACCOUNTS, (1 + id * 7_919 % 100_000) as i64)
}

fn order_transfers(cluster: &Cluster, round: u64) {
    let messages = Value::from_iter((round * EACH_ROUND..(round + 1) * EACH_ROUND).map(|id| {
        let (from, to, cents) = transfer(id);
        let body = json!({"id": id, "from": from.to_string(), "to": to.to_string(), "cents": cents});
        json!({"id": id.to_string(), "key": from.to_string(), "body": body.to_string()})
    }));
    wait_until("transfers", || cluster.broker().post("/v1/topics/transfers/messages", &messages).status < 300);
}

fn acked(cluster: &Cluster) -> u64 {
    wait_for("counts", || {
        Some(cluster.broker().get(TELLERS)).filter(|it| it.status == 200)?.json(200)["acked"].as_u64()
    })
}

/// Each posting's transfer, account and amount.
fn ledger(cluster: &Cluster) -> Vec<(u64, u64, i64)> {
    let output = run(&mut cluster.cli(&["consume", "ledger", "--from", "earliest", "--until-end", "--json"])).success();
    let posting = |line| {
        let message: Value = serde_json::from_str(line).unwrap();
        let body: Value = serde_json::from_str(message["body"].as_str().unwrap()).unwrap();
        let account = message["key"].as_str().unwrap().parse().unwrap();
        (body["transfer"].as_u64().unwrap(), account, body["cents"].as_i64().unwrap())
    };
    output.text().lines().map(posting).collect()
}

fn balances(postings: &[(u64, u64, i64)]) -> BTreeMap<u64, i64> {
    let mut balances = BTreeMap::new();
    postings.iter().for_each(|(_, account, cents)| *balances.entry(*account).or_default() += cents);
    balances
}

#[test]
fn the_bank_balances_to_the_cent_through_the_deaths_of_tellers_brokers_and_bookies() {
    let cluster = Cluster::start(1, 4, 3);
    ["transfers", "ledger"].iter().for_each(|topic| cluster.create_topic(topic, json!({"partitions": 4})));
    cluster.broker().put(TELLERS, json!({"visibility_timeout": "5s", "max_attempts": 0, "backoff": "0s"})).json(201);
    let teller = || Process::start(Command::new(env!("CARGO_BIN_EXE_bank")).args(cluster.servers()));
    let mut tellers = [teller(), teller(), teller()];

    for round in 0..ROUNDS {
        order_transfers(&cluster, round);
        // So the death comes while transactions are under way.
        wait_until("the round to begin", || acked(&cluster) > round * EACH_ROUND);
        let which = (round / 3) as usize;
        let node = match round % 3 {
            0 => &cluster.brokers[which],
            1 => &cluster.bookies[which],
            _ => {
                // Dropping a process kills it.
                tellers[which] = teller();
                continue;
            }
        };
        node.kill();
        wait_until("work without it", || acked(&cluster) > round * EACH_ROUND + EACH_ROUND / 2);
        node.restart();
    }
    wait_until("every transfer", || acked(&cluster) == ROUNDS * EACH_ROUND);
    wait_until("every marker", || {
        Some(cluster.broker().get("/v1/transactions")).is_some_and(|it| it.status == 200 && it.json(200)["total"] == 0)
    });

    let mut expected = Vec::from_iter((0..ROUNDS * EACH_ROUND).flat_map(|id| {
        let (from, to, cents) = transfer(id);
        [(id, from, -cents), (id, to, cents)]
    }));
    let mut booked = ledger(&cluster);
    assert_eq!((balances(&booked).len() as u64, balances(&booked)), (ACCOUNTS, balances(&expected)));
    expected.sort_unstable();
    booked.sort_unstable();
    assert_eq!(booked, expected);
    assert!(tellers.iter_mut().all(Process::is_running));
}
