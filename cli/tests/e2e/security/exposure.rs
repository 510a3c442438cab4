//! A node that checks nobody stays out of reach of other machines and of web pages.

use crate::harness::{Cluster, Sandbox, request_with, run, tidelog};

#[test]
fn any_other_address_than_loopback_needs_tls_or_the_word_insecure() {
    let sandbox = Sandbox::new();
    let (dir, token) = (sandbox.path("data"), sandbox.write("token", super::ADMIN));
    let commands = [
        format!("dev --listen 0.0.0.0:0 --data-dir {dir}"),
        format!("dev --listen 0.0.0.0:0 --data-dir {dir} --admin-token-file {token}"),
        format!("dev --listen 127.0.0.1:0 --kafka-listen 0.0.0.0:0 --data-dir {dir}"),
        format!("local --listen 0.0.0.0:0 --data-dir {dir}"),
        format!("metadata --id 1 --peers 1=127.0.0.1:1 --listen 0.0.0.0:0 --data-dir {dir}"),
        format!("bookie --metadata 127.0.0.1:1 --listen 0.0.0.0:0 --advertise 127.0.0.1:0 --data-dir {dir}"),
        "broker --metadata 127.0.0.1:1 --listen 0.0.0.0:0 --advertise 127.0.0.1:0".to_owned(),
        "relay --postgres postgres://shop@127.0.0.1:1/shop --metrics-listen 0.0.0.0:0".to_owned(),
    ];
    for command in commands {
        run(&mut tidelog(command.split(' '))).failure(2, &["not loopback", "--tls-dir", "--insecure"]);
    }
    assert!(!std::fs::exists(dir).unwrap());
    run(&mut tidelog(["broker", "--metadata", "127.0.0.1:1", "--admin-token-file", &token])).failure(2, &["--tls-dir"]);
}

#[test]
fn an_open_broker_refuses_other_origins_and_foreign_hosts() {
    let cluster = Cluster::dev();
    let (address, own) = (&cluster.broker().address, format!("http://{}", cluster.broker().address));
    let publish = |headers: &[(&str, &str)]| {
        request_with(address, "POST", "/v1/topics/t/messages", headers, br#"{"body": "x"}"#).unwrap().status
    };
    let refused: [&[_]; 6] = [
        &[("origin", "https://shop.example")],
        &[("origin", "null")],
        &[("origin", "http://localhost:3000"), ("host", "localhost:7650")],
        &[("sec-fetch-site", "cross-site")],
        &[("host", "rebound.example:7650"), ("origin", "http://rebound.example:7650")],
        &[("host", "127.0.0.1.rebound.example")],
    ];
    assert_eq!(refused.map(publish), [403; 6]);
    assert_eq!(cluster.broker().get("/v1/topics/t").status, 404);
    let served: [&[_]; 3] = [&[("origin", &*own)], &[("host", "LocalHost:1")], &[("host", "[::1]:7650")]];
    assert_eq!(served.map(publish), [201; 3]);
    assert_eq!(
        request_with(address, "GET", "/console/", &[("sec-fetch-site", "cross-site")], b"").unwrap().status,
        200
    );
}

#[test]
fn what_a_web_page_can_send_reaches_no_service_of_an_open_node() {
    let cluster = Cluster::start(1, 1, 1);
    let calls =
        [(&cluster.metadata[0], "metadata.v1.Metadata/Propose"), (&cluster.bookies[0], "bookie.v1.Bookie/Fence")];
    for (node, method) in calls {
        let reply = node.send("POST", &format!("/tidelog.{method}"), [0; 5]);
        assert_eq!(reply.headers["grpc-status"], (tonic::Code::PermissionDenied as u8).to_string());
    }
}
