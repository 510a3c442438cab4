//! The short programs under `examples`, built as a user would: on the Python package, or on stubs for Go.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use serde_json::json;

use crate::harness::{Cluster, Node, Output, Process, in_repository, run, tool, wait_until};
use crate::steps::first_partition;

/// Where Debian keeps the source of Go libraries.
const GO_LIBRARIES: &str = "/usr/share/gocode";

static GO_BUILDS: Mutex<()> = Mutex::new(());

fn generate(outputs: &[String]) {
    let files = std::fs::read_dir(in_repository("proto/tidelog/v1")).unwrap();
    let files = files.map(|file| Path::new("tidelog/v1").join(file.unwrap().file_name()));
    let mut protoc = Command::new(tool("python"));
    run(protoc.current_dir(in_repository("proto")).args(["-m", "grpc_tools.protoc", "-I."]).args(outputs).args(files))
        .success();
}

/// The command for the Python example of this `name`.
fn python(cluster: &Cluster, name: &str) -> Command {
    let mut command = Command::new(tool("python"));
    command.arg(in_repository("examples/python").join(name).with_extension("py"));
    command.envs(crate::python_client::install(&cluster.sandbox)).env("no_grpc_proxy", cluster.sandbox.host());
    command
}

fn go(cluster: &Cluster, name: &str) -> Command {
    let (root, program) = (cluster.sandbox.path("go"), PathBuf::from(cluster.sandbox.path(name)));
    std::fs::create_dir_all(format!("{root}/src")).unwrap();
    generate(&[format!("--go_out={root}/src"), format!("--go-grpc_out={root}/src")]);
    let mut build = Command::new(tool("go"));
    build.envs([("GO111MODULE", "off"), ("GOPATH", &format!("{root}:{GO_LIBRARIES}"))]);
    build.env("GOCACHE", in_repository(".tools/go-cache")).current_dir(in_repository("examples/go").join(name));
    // One at a time, so that only the first compiles the libraries.
    let _turn = GO_BUILDS.lock();
    run(build.args(["build", "-o"]).arg(&program)).success();
    Command::new(program)
}

fn a_payment_is_stored_once_through_an_outage_and_a_second_run(language: fn(&Cluster, &str) -> Command) {
    let cluster = Cluster::dev();
    let mut publish = language(&cluster, "publish_once");
    publish.args(["--server", &cluster.brokers[0].address, "17"]);
    cluster.kill_all();
    let mut first = Process::start(&mut publish);
    first.wait_for_stderr("trying again");
    cluster.start_all();
    assert_eq!(first.wait().success().text(), "order 17: now at offset 0\n");
    assert_eq!(run(publish.arg("18")).success().text(), "order 17: already at offset 0\norder 18: now at offset 1\n");
}

#[test]
fn python_publishes_once() {
    a_payment_is_stored_once_through_an_outage_and_a_second_run(python);
}

#[test]
fn go_publishes_once() {
    a_payment_is_stored_once_through_an_outage_and_a_second_run(go);
}

#[test]
fn the_go_member_goes_on_where_its_group_left_off() {
    let cluster = Cluster::dev();
    let mut member = go(&cluster, "group_member");
    member.args(["--server", &cluster.broker().address, "--count", "1"]);
    for (offset, body) in ["placed", "paid"].into_iter().enumerate() {
        cluster.broker().post("/v1/topics/orders/messages", json!({"body": body})).json(201);
        assert_eq!(run(&mut member).success().text(), format!("partition 0 offset {offset}: {body}\n"));
    }
    assert_eq!(cluster.broker().get("/v1/groups/billing").json(200)["member_count"], 0);
}

#[test]
fn the_go_programs_outlast_their_broker_and_a_slow_job() {
    let (cluster, mail) = (Cluster::start(1, 3, 2), "/v1/topics/orders/subscriptions/mail");
    cluster.create_topic("orders", "{}");
    let (owner, other) = (cluster.owner("orders", 0), cluster.non_owner("orders", 0));
    owner.put(mail, json!({"visibility_timeout": "2s", "max_attempts": 1})).json(201);
    let (mut member, mut worker) = (go(&cluster, "group_member"), go(&cluster, "worker"));
    let flags = ["--server", &format!("{},{}", other.address, owner.address), "--count", "2"];
    let mut member = Process::start(member.args(flags));
    let mut worker = Process::start(worker.args(flags).args(["--job-time", "3s"]));
    let group = || owner.get("/v1/groups/billing");
    owner.post("/v1/topics/orders/messages", json!({"body": "a@b"})).json(201);
    wait_until("the first message to be done", || {
        owner.get(mail).json(200)["acked"] == 1 && group().status == 200 && group().json(200)["lag"] == 0
    });
    let id = group().json(200)["members"][0]["id"].take();

    other.kill();
    wait_until("the member to move", || group().json(200)["members"][0]["coordinator"] == owner.address);
    assert_eq!(group().json(200)["members"][0]["id"], id);
    worker.wait_for_stderr("trying the next broker");
    owner.send("PATCH", mail, r#"{"max_attempts": 5}"#).json(200);
    owner.post("/v1/topics/orders/messages", json!({"body": "c@d"})).json(201);
    assert_eq!(member.wait().success().text(), "partition 0 offset 0: a@b\npartition 0 offset 1: c@d\n");
    assert_eq!(worker.wait().success().text(), "mailed a@b\nmailed c@d\n");
}

fn a_worker_acks_what_it_has_done_and_nacks_poison(language: fn(&Cluster, &str) -> Command) {
    let (cluster, mail) = (Cluster::dev(), "/v1/topics/orders/subscriptions/mail");
    let mut worker = language(&cluster, "worker");
    let broker = cluster.broker();
    broker.post("/v1/topics/orders/messages", json!([{"body": "ann@example.com"}, {"body": "poison"}])).json(201);
    broker.put(mail, json!({"max_attempts": 2, "backoff": "0s"})).json(201);
    let output = run(worker.args(["--server", &broker.address, "--count", "3"])).success();
    let failures = [1, 2].map(|attempt| format!("attempt {attempt} has failed: not an address\n")).concat();
    assert_eq!(output.text(), format!("mailed ann@example.com\n{failures}"));
    wait_until("one dead letter and no backlog", || {
        let counts = broker.get(mail).json(200);
        counts["dead_lettered"] == 1 && counts["backlog"] == 0
    });
}

#[test]
fn python_works() {
    a_worker_acks_what_it_has_done_and_nacks_poison(python);
}

#[test]
fn go_works() {
    a_worker_acks_what_it_has_done_and_nacks_poison(go);
}

/// Runs one of the Python examples against a broker that does not own the first partition of `orders`.
fn python_example(cluster: &Cluster, name: &str, arguments: &[&str]) -> Output {
    run(python(cluster, name).args(["--server", &cluster.non_owner("orders", 0).address]).args(arguments))
}

#[test]
fn the_python_member_goes_on_where_its_group_left_off() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic("orders", r#"{"partitions": 2}"#);
    for (round, partition) in [0, 1, 0].into_iter().enumerate() {
        let message = json!({"partition": partition, "body": "paid"});
        cluster.broker().post("/v1/topics/orders/messages", message).json(201);
        let output = python_example(&cluster, "group_member", &["--count", "1"]);
        assert_eq!(output.success().text(), format!("partition {partition} offset {}: paid\n", round / 2));
    }
    let group = cluster.broker().get("/v1/groups/billing").json(200);
    assert_eq!((&group["lag"], &group["member_count"]), (&json!(0), &json!(0)));
}

#[test]
fn the_python_example_publishes_and_fetches_with_generated_stubs() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic("orders", "{}");
    let output = python_example(&cluster, "publish_and_fetch", &[]);
    let expected =
        (0..).zip(["placed", "paid", "shipped"]).map(|(at, body)| format!("partition 0 offset {at}: order-7 {body}\n"));
    assert_eq!(output.success().text(), expected.collect::<String>());
}

#[test]
fn a_kafka_group_a_share_group_and_an_sqs_queue_read_one_stored_copy() {
    // Without a store, so that no segment is on its way there while the copies are counted.
    let cluster = Cluster::start(1, 3, 1);
    let mut example = Command::new(tool("python"));
    example.arg(in_repository("examples/python/one_copy.py")).env("AWS_EC2_METADATA_DISABLED", "true");
    example.args(["--server", &cluster.broker().address, "--bootstrap", &cluster.bootstrap()]);
    let output = run(&mut example).success();

    let stored = first_partition(&cluster, "one-copy")["bookie_bytes"].as_u64().unwrap();
    assert!((1_000_000..1_100_000).contains(&stored), "{stored}");
    let size = format!("the topic holds {stored} bytes\n");
    let readers = ["the Kafka group billing", "the share group mail", "the SQS queue one-copy"];
    let read = readers.map(|reader| format!("{reader} has read all 1000 orders\n")).concat();
    assert_eq!(output.text(), format!("sent 1000 orders with 1000000 bytes\n{size}{read}{size}"));
    for subscription in ["mail", "sqs"] {
        let counts = cluster.broker().get(&format!("/v1/topics/one-copy/subscriptions/{subscription}")).json(200);
        assert_eq!((&counts["acked"], &counts["backlog"]), (&json!(1000), &json!(0)), "{subscription}");
    }

    // Each replica has each order once, beside the state of the queues, and metadata has none.
    let orders_at = |node: &Node| {
        let mut grep = Command::new("grep");
        grep.env("LC_ALL", "C").args(["--recursive", "--text", "--only-matching", "--no-filename"]);
        run(grep.args([r"order [0-9]\{4\} ", &node.data_dir])).text().to_owned()
    };
    let orders = String::from_iter((0..1000).map(|number| format!("order {number:04} \n")));
    cluster.bookies.iter().for_each(|bookie| assert_eq!(orders_at(bookie), orders, "{bookie}"));
    assert_eq!(orders_at(&cluster.metadata[0]), "");
}
