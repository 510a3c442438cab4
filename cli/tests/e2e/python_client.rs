//! The Python package, built from `python/` and installed outside the checkout.

use std::process::Command;

use serde_json::{Value, json};
use tidelog_checker::{Cursor, History, Tag};
use tidelog_proto::{Error, Message, Offset, StoredMessage};

use crate::harness::{Cluster, Process, Sandbox, in_repository, run, tool, wait_until};
use crate::security::{ADMIN, Secured};

/// Installs the package, and returns the variables by which Python finds it.
pub(crate) fn install(sandbox: &Sandbox) -> [(&'static str, String); 2] {
    let (site, mut pip) = (sandbox.path("site"), Command::new(tool("python")));
    pip.args(["-B", "-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "--target", &site]);
    run(pip.arg(in_repository("python"))).success();
    [("PYTHONPATH", site), ("PYTHONDONTWRITEBYTECODE", "1".to_owned())]
}

fn script(name: &str, sandbox: &Sandbox, server: &str) -> Command {
    let mut python = Command::new(tool("python"));
    python.arg(in_repository("python/tests").join(name)).envs(install(sandbox)).env("TIDELOG_SERVER", server);
    python
}

#[test]
fn producers_keep_their_promises() {
    let cluster = Cluster::dev();
    run(&mut script("test_producer.py", &cluster.sandbox, &cluster.broker().address)).success();
}

#[test]
fn consumers_and_their_transactions_keep_theirs() {
    let cluster = Cluster::dev();
    run(&mut script("test_consumer.py", &cluster.sandbox, &cluster.broker().address)).success();
}

#[test]
fn workers_and_their_transactions_keep_theirs() {
    let cluster = Cluster::dev();
    run(&mut script("test_worker.py", &cluster.sandbox, &cluster.broker().address)).success();
}

#[test]
fn a_client_logs_in_and_administers() {
    let (secured, sandbox) = (Secured::start(), Sandbox::new());
    run(script("test_admin.py", &sandbox, secured.address()).env("TIDELOG_TOKEN", ADMIN)).success();
}

/// The lines that begin with `word`, without it.
fn reports(output: &str, word: &str) -> Vec<Vec<Value>> {
    let lines = output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')?.strip_prefix(word));
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn number(value: &Value) -> u32 {
    value.as_u64().unwrap() as u32
}

#[test]
fn the_checker_finds_nothing_lost_or_doubled_while_brokers_are_killed_and_frozen() {
    let cluster = Cluster::start(1, 3, 3);
    cluster.create_topic("orders", json!({"partitions": 4}));
    let mut load = Process::start(&mut script("under_faults.py", &cluster.sandbox, &cluster.broker().address));
    let input = load.stdin();
    let mut go_on = || {
        let mut progress = || {
            assert!(load.is_running(), "{}", load.stderr());
            let output = load.stdout();
            ["confirmed", "consumed", "worked", "copied"].map(|word| output.matches(word).count())
        };
        let before = progress();
        wait_until("every part to go on", || progress().iter().zip(before).all(|(now, before)| *now > before + 100));
    };
    go_on();
    for broker in &cluster.brokers {
        broker.kill();
        go_on();
        broker.restart();
        go_on();
    }
    let owner = cluster.owner("orders", 0);
    owner.freeze();
    go_on();
    go_on();
    owner.thaw();
    drop(input);
    let output = load.wait().success();

    let (history, tag) = (History::default(), |it: &[Value]| Tag { writer: number(&it[0]), number: number(&it[1]) });
    for sent in reports(output.text(), "sent") {
        let writer = history.add_writer();
        (0..number(&sent[0])).for_each(|_| _ = history.send(writer));
    }
    for it in reports(output.text(), "confirmed") {
        history.confirmed(tag(&it), number(&it[2]), Offset(number(&it[3]).into()));
    }
    for it in reports(output.text(), "failed") {
        let error = if it[2] == "outcome_unknown" { Error::outcome_unknown("") } else { Error::unavailable("") };
        history.failed(tag(&it), &error);
    }
    let mut cursor = Cursor::default();
    for it in reports(output.text(), "fetched") {
        let message = Message::new(serde_json::from_value::<Vec<u8>>(it[2].clone()).unwrap());
        history.read(
            &mut cursor,
            &StoredMessage { partition: number(&it[0]), offset: Offset(number(&it[1]).into()), message },
        );
    }
    let tally = history.verdict(&cursor).unwrap();
    assert_eq!((tally.confirmed, tally.stored), (tally.sent, tally.sent), "{:?}", history.first_error());
    assert!(tally.sent > 500, "{tally:?}");
}
