//! One greedy or stalled client does not hurt the others.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::{ADMIN, Secured};
use crate::harness::{Cluster, request, run, run_with_input, wait_until};

#[test]
fn a_token_that_is_over_its_rate_is_refused_and_no_other() {
    let secured = Secured::with_orders();
    let token = secured.token("greedy --produce orders --max-bytes 1KiB");
    let publish = |token| secured.send(token, "POST /v1/topics/orders/messages", json!({"body": "x".repeat(1 << 20)}));
    publish(&token).json(201);
    let refused = publish(&token);
    assert!(refused.json(429)["error"]["code"] == "overloaded" && refused.headers.contains_key("retry-after"));
    publish(ADMIN).json(201);
    assert_eq!(secured.send(ADMIN, "GET /v1/topics/orders", "").json(200)["partitions"][0]["end"], 3);
}

/// Only the least that it may take is asserted, which no slow machine can undercut.
#[test]
fn a_rate_slows_streams_down_and_loses_nothing() {
    let secured = Secured::start();
    let lines = format!("{}\n", "x".repeat(100_000)).repeat(60);
    let (bytes, calls) =
        (secured.token("bytes --admin * --max-bytes 1MB"), secured.token("calls --admin * --max-requests 10"));
    let start = Instant::now();
    run_with_input(&mut secured.cli(&bytes, "produce t"), lines.as_bytes()).success();
    assert_eq!(run(&mut secured.cli(&bytes, "consume t --until-end")).success().text(), lines);
    assert!(start.elapsed() > Duration::from_secs(5), "12 MB pass, less a burst and a last answer");

    let start = Instant::now();
    (0..32).for_each(|_| drop(secured.send(&calls, "GET /v1/caller", "").json(200)));
    assert!(start.elapsed() > Duration::from_secs(2));
}

#[test]
fn connections_past_the_limit_get_only_health_checks_and_idle_ones_are_closed() {
    let cluster = Cluster::plan_dev().with_flag("dev", "--max-connections-per-address", "8").started();
    let (broker, mut held) = (cluster.broker(), Vec::new());
    let is_served = || request(&broker.address, "GET", "/v1/topics", b"").is_ok_and(|reply| reply.status == 200);
    // Both ports count together.
    held.extend([&broker.address, &broker.kafka].repeat(6).iter().map(|port| TcpStream::connect(port).unwrap()));
    wait_until("a refusal", || {
        // A probe may have had a place at the moment when the last of those asked for one.
        held.push(TcpStream::connect(&broker.kafka).unwrap());
        !is_served()
    });
    held.extend([&broker.kafka; 2].map(|port| TcpStream::connect(port).unwrap()));
    assert_eq!(["/healthz", "/readyz", "/v1/topics"].map(|path| broker.get(path).status), [200, 200, 503]);
    held.clear();
    wait_until("room", is_served);

    let cluster = Cluster::plan_dev().with_flag("dev", "--idle-timeout", "1s").started();
    cluster.create_topic("t", "{}");
    let silent = [&cluster.broker().address, &cluster.broker().kafka].map(|port| TcpStream::connect(port).unwrap());
    assert_eq!(cluster.broker().get("/v1/topics/t/partitions/0/messages?wait=3s").json(200)["end"], 0);
    for mut connection in silent {
        connection.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        assert_eq!(connection.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn clients_that_read_no_answers_are_cut_once_memory_is_short() {
    let cluster = Cluster::dev();
    let (broker, body) = (cluster.broker(), "x".repeat((8 << 20) - 100));
    run_with_input(&mut cluster.cli(&["produce", "t"]), body.as_bytes()).success();
    // One HTTP/2 connection whose window stays shut, with many fetches on it.
    let mut stalled = TcpStream::connect(&broker.address).unwrap();
    stalled
        .write_all(&[&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(4, 0, 0, b"\0\x04\0\0\0\0")].concat())
        .unwrap();
    let literal = |name: &str, value: &str| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    let head = [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", "/tidelog.v1.Messages/Fetch"),
        ("content-type", "application/grpc"),
    ];
    let head = head.map(|(name, value)| literal(name, value)).concat();
    for stream in (1..80).step_by(2) {
        stalled
            .write_all(&[frame(1, 4, stream, &head), frame(0, 1, stream, b"\0\0\0\0\x03\x0a\x01t")].concat())
            .unwrap();
    }
    wait_until("the cut", || {
        broker.get("/metrics").metric(r#"tidelog_cut_connections_total{reason="unread"}"#) == Some(1.0)
    });
    assert_eq!(run(&mut cluster.cli(&["consume", "t", "--until-end"])).success().text().trim_end(), body);
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}
