//! Programs that know nothing of Tidelog but its `.proto` files, talking to a broker that does not own the partition.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Cluster, in_repository, run, tool};

#[test]
fn grpcurl_publishes_and_fetches_by_reflection() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic("orders", "{}");
    let address = &cluster.non_owner("orders", 0).address;
    let grpcurl = |arguments: &[&str]| run(Command::new(tool("grpcurl")).arg("-plaintext").args(arguments)).success();
    let call = |method, request: Value| -> Value {
        serde_json::from_str(grpcurl(&["-emit-defaults", "-d", &request.to_string(), address, method]).text()).unwrap()
    };
    assert!(grpcurl(&[address, "list"]).text().contains("tidelog.v1.Cluster\ntidelog.v1.Messages\ntidelog.v1.Topics"));
    assert_eq!(call("grpc.health.v1.Health/Check", json!({}))["status"], "SERVING");
    assert_eq!(call("tidelog.v1.Cluster/GetCluster", json!({}))["nodes"].as_array().unwrap().len(), 6);

    let publish = json!({"topic": "orders", "messages": [{"body": "cGFpZA==", "headers": [{"name": "by"}]}]});
    assert_eq!(call("tidelog.v1.Messages/Publish", publish)["results"][0]["offset"], "0");
    let message = &call("tidelog.v1.Messages/Fetch", json!({"topic": "orders"}))["messages"][0];
    assert_eq!((&message["body"], &message["headers"]), (&json!("cGFpZA=="), &json!([{"name": "by"}])));
}

#[test]
fn the_python_example_publishes_and_fetches_with_generated_stubs() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic("orders", "{}");
    let stubs = cluster.sandbox.path("");
    run(Command::new(tool("python"))
        .current_dir(in_repository("proto"))
        .args(["-m", "grpc_tools.protoc", "-I.", "--python_out", &stubs, "--grpc_python_out", &stubs])
        .args(["tidelog/v1/messages.proto", "tidelog/v1/topics.proto"]))
    .success();

    let output = run(Command::new(tool("python"))
        .arg(in_repository("examples/python/publish_and_fetch.py"))
        .args(["--server", &cluster.non_owner("orders", 0).address])
        .envs([("PYTHONPATH", stubs), ("no_grpc_proxy", cluster.sandbox.host())]));
    let expected =
        (0..).zip(["placed", "paid", "shipped"]).map(|(at, body)| format!("partition 0 offset {at}: order-7 {body}\n"));
    assert_eq!(output.success().text(), expected.collect::<String>());
}
