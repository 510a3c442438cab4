//! Starting and stopping nodes: settings, ports, data directories and signals.

use std::net::TcpListener;
use std::path::Path;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, Node, Process, Sandbox, request, run, tidelog};

/// The address in a line such as `tidelog dev is ready on ADDRESS`.
fn announced_address(stdout: &str) -> &str {
    stdout.split_once(" on ").unwrap().1.split_whitespace().next().unwrap()
}

#[test]
fn exit_status_tells_done_from_wrong_usage() {
    assert_eq!(run(&mut tidelog(["--version"])).success().text(), format!("tidelog {}\n", env!("CARGO_PKG_VERSION")));
    let mistakes: [(&[&str], &str); 8] = [
        (&["bookie"], "--metadata"),
        (&["dev", "--lisen", "a:1"], "--listen"),
        (&["dev", "--listen", "7650"], "expected HOST:PORT"),
        (&["dev", "--kafka-listen", "9092"], "127.0.0.1:9092, or off"),
        (&["dev", "--config", "missing.toml"], "missing.toml: cannot read"),
        (&["metadata", "--id", "3", "--peers", "1=a:1,2=b:1"], "must include this node"),
        (&["metadata", "--id", "1", "--peers", "1=a:1,1=b:1"], "names node 1 twice"),
        (&["local", "--metadata-nodes", "2"], "1, 3 or 5"),
    ];
    for (arguments, expected) in mistakes {
        assert_eq!(run(&mut tidelog(arguments)).failure(2, &[expected]).text(), "");
    }
}

#[test]
fn dev_takes_its_settings_from_a_file_and_variables_and_prints_its_real_port() {
    let sandbox = Sandbox::new();
    let content = format!("listen = '{}:0'\nkafka_listen = 'off'\ndata-dir = '{}'", sandbox.host(), sandbox.path("a"));
    let mut command = tidelog(["dev", "--config", &sandbox.write("dev.toml", content)]);
    let mut dev = Process::start(command.env("TIDELOG_DATA_DIR", sandbox.path("b")));

    let stdout = dev.wait_for_stdout("curl");
    let address = announced_address(&stdout);
    assert!(address.starts_with(&sandbox.host()), "{stdout}");
    let reply = request(address, "POST", "/v1/topics/orders/messages", br#"{"key":"order-7","body":"paid"}"#).unwrap();
    assert_eq!(reply.json(201), json!({"partition": 0, "offset": 0}));
    assert!(Path::new(&sandbox.path("b/identity")).exists() && !Path::new(&sandbox.path("a")).exists());

    dev.signal(Signal::INT);
    assert_eq!(dev.wait().success().stderr, "", "logs are quiet when all is well");
}

#[test]
fn roles_start_in_any_order_and_are_healthy_before_they_are_ready() {
    let cluster = Cluster::plan(3, 1, 1);
    for node in [&cluster.brokers[0], &cluster.bookies[0], &cluster.metadata[2]] {
        node.start();
        node.wait_for_ok("/healthz");
        assert_eq!(node.get("/readyz").status, 503);
    }
    cluster.start_all();
    cluster.create_topic("orders", json!({"replicas": 1}));
    cluster.broker().post("/v1/topics/orders/messages", json!({"body": "paid"})).json(201);

    for node in cluster.nodes() {
        let metrics = node.get("/metrics");
        assert!(metrics.status == 200 && metrics.text.contains("\ntidelog_"), "{}: {metrics:?}", node.address);
    }
}

#[test]
fn too_few_bookies_is_an_error_that_says_so() {
    let cluster = Cluster::start(1, 2, 1);
    let refusal = cluster.broker().put("/v1/topics/orders", "{}");
    assert!(refusal.status >= 400 && refusal.text.contains("bookies"), "{refusal:?}");
    assert_eq!(cluster.broker().post("/v1/topics/orders/messages", json!({"body": "paid"})).status, 404);
}

#[test]
fn every_role_stops_gracefully_whether_it_is_ready_or_still_waiting() {
    let cluster = Cluster::plan(3, 1, 1);
    for node in cluster.nodes() {
        node.start();
        node.process().wait_for_stdout("is starting on");
        node.wait_for_ok("/healthz");
        node.stop();
    }
    cluster.start_all();
    for node in cluster.nodes().rev() {
        assert!(node.stop().text().contains(&format!("is ready on {}", node.address)));
    }
}

#[test]
fn a_port_in_use_is_named_and_leaves_no_directory_behind() {
    let sandbox = Sandbox::new();
    let (address, data_dir) = (sandbox.address(), sandbox.path("data"));
    let _taken = TcpListener::bind(&address).unwrap();
    let (peers, seed) = (format!("1={address}"), sandbox.address());
    let commands: [&[&str]; 5] = [
        &["dev"],
        &["local"],
        &["metadata", "--id", "1", "--peers", &peers],
        &["bookie", "--metadata", &seed],
        &["broker", "--metadata", &seed],
    ];
    for arguments in commands {
        let output = run(tidelog(arguments).args(["--listen", &address]).env("TIDELOG_DATA_DIR", &data_dir));
        assert_eq!(output.failure(1, &[&address, "in use", "--listen"]).stderr.lines().count(), 1);
        assert!(!Path::new(&data_dir).exists());
    }
}

#[test]
fn a_foreign_directory_is_refused_and_left_as_it_was() {
    let sandbox = Sandbox::new();
    sandbox.write("thesis.txt", "mine");
    let (address, seed, folder) = (sandbox.address(), sandbox.address(), sandbox.path(""));
    let peers = format!("1={address}");
    let commands: [&[&str]; 4] =
        [&["dev"], &["local"], &["metadata", "--id", "1", "--peers", &peers], &["bookie", "--metadata", &seed]];
    for arguments in commands {
        run(tidelog(arguments).args(["--listen", &address, "--data-dir", &folder]).env("TIDELOG_KAFKA_LISTEN", "off"))
            .failure(1, &[&folder, "thesis.txt"]);
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
    }
}

#[test]
fn a_directory_serves_one_process_and_one_command() {
    let cluster = Cluster::dev();
    let flags = ["--listen", &cluster.sandbox.address(), "--data-dir", &cluster.brokers[0].data_dir];
    run(tidelog(["dev", "--kafka-listen", "off"]).args(flags)).failure(1, &["another process is using it"]);
    cluster.broker().stop();
    run(tidelog(["local"]).args(flags)).failure(1, &["belongs to `tidelog dev`"]);
}

#[test]
fn a_bookie_refuses_to_join_another_cluster() {
    let (home, other) = (Cluster::start(1, 1, 0), Cluster::start(1, 0, 0));
    let bookie = &home.bookies[0];
    bookie.stop();
    let flags = ["--listen", &bookie.address, "--data-dir", &bookie.data_dir, "--metadata", &other.metadata[0].address];
    run(tidelog(["bookie"]).args(flags)).failure(1, &["belongs to cluster", "check the metadata addresses"]);
    bookie.restart();
}

#[test]
fn a_broker_tells_clients_the_address_it_was_given_for_them() {
    let cluster = Cluster::start(1, 1, 0);
    let (sandbox, public) = (&cluster.sandbox, cluster.sandbox.address());
    let flags = ["--metadata", &cluster.metadata[0].address, "--advertise-client", &public];
    let broker = Node::new(sandbox, "broker", sandbox.address(), &flags);
    broker.restart();
    broker.put("/v1/topics/orders", json!({"replicas": 1})).json(201);
    assert_eq!(broker.get("/v1/topics/orders").json(200)["partitions"][0]["owner"], public);
}
