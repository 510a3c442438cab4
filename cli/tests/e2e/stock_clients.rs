//! Programs that know nothing of Tidelog but its `.proto` files, talking to a broker that does not own the partition.

use std::process::Command;

use serde_json::{Value, json};

use crate::examples::python;
use crate::harness::{Cluster, Output, run, tool};

#[test]
fn grpcurl_publishes_and_fetches_by_reflection() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic("orders", "{}");
    let address = &cluster.non_owner("orders", 0).address;
    let grpcurl = |arguments: &[&str]| run(Command::new(tool("grpcurl")).arg("-plaintext").args(arguments)).success();
    let call = |method, request: Value| -> Value {
        serde_json::from_str(grpcurl(&["-emit-defaults", "-d", &request.to_string(), address, method]).text()).unwrap()
    };
    assert!(grpcurl(&[address, "list"]).text().contains(
        "tidelog.v1.Cluster\ntidelog.v1.Groups\ntidelog.v1.Messages\ntidelog.v1.Subscriptions\ntidelog.v1.Tokens\ntidelog.v1.Topics"
    ));
    assert_eq!(call("grpc.health.v1.Health/Check", json!({}))["status"], "SERVING");
    assert_eq!(call("tidelog.v1.Cluster/GetCluster", json!({}))["nodes"].as_array().unwrap().len(), 6);

    let publish = json!({"topic": "orders", "messages": [{"body": "cGFpZA==", "headers": [{"name": "by"}]}]});
    assert_eq!(call("tidelog.v1.Messages/Publish", publish)["results"][0]["offset"], "0");
    let message = &call("tidelog.v1.Messages/Fetch", json!({"topic": "orders"}))["messages"][0];
    assert_eq!((&message["body"], &message["headers"]), (&json!("cGFpZA=="), &json!([{"name": "by"}])));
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
        let output = python_example(&cluster, "group_member.py", &["--count", "1"]);
        assert_eq!(output.success().text(), format!("partition {partition} offset {}: paid\n", round / 2));
    }
    let group = cluster.broker().get("/v1/groups/billing").json(200);
    assert_eq!((&group["lag"], &group["member_count"]), (&json!(0), &json!(0)));
}

#[test]
fn the_python_example_publishes_and_fetches_with_generated_stubs() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic("orders", "{}");
    let output = python_example(&cluster, "publish_and_fetch.py", &[]);
    let expected =
        (0..).zip(["placed", "paid", "shipped"]).map(|(at, body)| format!("partition 0 offset {at}: order-7 {body}\n"));
    assert_eq!(output.success().text(), expected.collect::<String>());
}
