//! `tidelog local` and the processes that it starts.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{Process, Sandbox, request, run, tidelog, wait_until};
use crate::steps::retried;

const SMALL: [&str; 6] = ["--metadata-nodes", "1", "--bookies", "2", "--brokers", "2"];

/// Its address comes from a variable, which its children must not take for theirs.
fn local(sandbox: &Sandbox, listen: &str, flags: &[&str]) -> Command {
    let config = sandbox.write("local.toml", "json = true");
    let mut command = tidelog(["local", "--data-dir", &sandbox.path("data")]);
    command.args(flags).env("TIDELOG_LISTEN", listen).env("TIDELOG_CONFIG", config);
    command
}

/// Starts it, and returns it with its nodes once they are ready.
fn start(mut command: Command) -> (Process, Vec<Value>) {
    let mut process = Process::start(&mut command);
    let printed: Value = serde_json::from_str(&process.wait_for_stdout("\n")).unwrap();
    (process, printed["nodes"].as_array().unwrap().clone())
}

fn address(node: &Value) -> &str {
    node["address"].as_str().unwrap()
}

fn listens(node: &Value) -> bool {
    TcpStream::connect(address(node)).is_ok()
}

#[test]
fn a_local_cluster_keeps_its_addresses_and_messages_and_stops_all_its_nodes() {
    let sandbox = Sandbox::new();
    let listen = format!("{}:0", sandbox.host());
    let (mut first, nodes) = start(local(&sandbox, &listen, &[]));
    let roles: Vec<_> = nodes.iter().map(|node| node["role"].as_str().unwrap()).collect();
    assert_eq!(roles, [["metadata"; 3], ["bookie"; 3], ["broker"; 3]].concat());
    for node in &nodes {
        assert_eq!(request(address(node), "GET", "/readyz", b"").unwrap().status, 200);
    }
    let send = |method, path, body: &str| request(address(&nodes[8]), method, path, body.as_bytes()).unwrap();
    send("PUT", "/v1/topics/orders", "{}").json(201);
    send("POST", "/v1/topics/orders/messages", r#"{"body":"paid"}"#).json(201);

    first.signal(Signal::TERM);
    assert_eq!(first.wait().success().stderr, "");
    assert!(!nodes.iter().any(listens));

    let (_second, again) = start(local(&sandbox, &listen, &[]));
    assert!(again.iter().map(address).eq(nodes.iter().map(address)));
    let fetched = retried(|| send("GET", "/v1/topics/orders/partitions/0/messages", ""));
    assert_eq!(fetched.json(200)["messages"][0]["body"], json!("paid"));
}

#[test]
fn a_dead_node_is_reported_and_none_outlives_kill_9_of_local() {
    let sandbox = Sandbox::new();
    let listen = sandbox.address();
    let (mut process, nodes) = start(local(&sandbox, &listen, &SMALL));
    assert_eq!(address(&nodes[3]), listen);

    let pid = Pid::from_raw(nodes[3]["pid"].as_i64().unwrap().try_into().unwrap()).unwrap();
    kill_process(pid, Signal::KILL).unwrap();
    wait_until("the report", || process.stderr().contains("broker-1") && process.stderr().contains("SIGKILL"));
    assert_eq!(nodes.iter().map(listens).collect::<Vec<_>>(), [true, true, true, false, true]);

    process.signal(Signal::KILL);
    wait_until("every node to end", || !nodes.iter().any(listens));
}

#[test]
fn a_node_that_cannot_start_fails_local_with_its_own_error() {
    let sandbox = Sandbox::new();
    let listen = sandbox.address();
    let mut second_broker: std::net::SocketAddr = listen.parse().unwrap();
    second_broker.set_port(second_broker.port() + 1);
    let _taken = TcpListener::bind(second_broker).unwrap();

    let expected = format!("broker-2 could not start: cannot listen on {second_broker}: the port is in use");
    run(&mut local(&sandbox, &listen, &SMALL)).failure(1, &[&expected]);
    assert!(TcpStream::connect(&listen).is_err());
}

#[test]
fn tokens_need_tls_and_either_setting_may_come_from_a_variable() {
    let sandbox = Sandbox::new();
    let (listen, token, missing) = (sandbox.address(), sandbox.path("admin.token"), sandbox.path("no-certificates"));
    run(&mut local(&sandbox, &listen, &["--admin-token-file", &token])).failure(2, &["needs --tls-dir"]);
    run(local(&sandbox, &listen, &[]).env("TIDELOG_ADMIN_TOKEN_FILE", &token)).failure(2, &["needs --tls-dir"]);
    // It gets as far as reading the certificates.
    run(local(&sandbox, &listen, &["--admin-token-file", &token]).env("TIDELOG_TLS_DIR", &missing))
        .failure(2, &[&missing]);
}

#[test]
fn a_restart_may_add_bookies_but_not_leave_out_a_node_that_has_data() {
    let sandbox = Sandbox::new();
    let listen = sandbox.address();
    let (mut first, _) = start(local(&sandbox, &listen, &SMALL));
    first.signal(Signal::INT);
    first.wait().success();

    run(&mut local(&sandbox, &listen, &["--bookies", "1"])).failure(2, &["has --bookies 2"]);
    run(&mut local(&sandbox, &listen, &["--metadata-nodes", "3"])).failure(2, &["has --metadata-nodes 1"]);
    let (_second, nodes) = start(local(&sandbox, &listen, &["--bookies", "3", "--brokers", "1"]));
    let names: Vec<_> = nodes.iter().map(|node| node["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["metadata-1", "bookie-1", "bookie-2", "bookie-3", "broker-1"]);
}
