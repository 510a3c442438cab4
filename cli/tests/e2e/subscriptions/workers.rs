//! Who works a subscription, and how fast.

use tidelog_client::{Client, WorkerOptions};

use super::*;
use crate::steps::cli;

#[test]
fn any_broker_tells_of_every_worker_and_of_what_it_holds() {
    let (cluster, runtime) = (Cluster::start(1, 3, 2), tokio::runtime::Runtime::new().unwrap());
    cluster.create_topic("t", json!({}));
    let rest = Rest::create(&cluster, "s", json!({"visibility_timeout": "1h"}));
    publish(&cluster, plain(&["a", "b", "c"]));
    rest.next();
    let connect = |broker: usize, label: &str, prefetch| {
        runtime.block_on(async {
            let client = Client::connect([&cluster.brokers[broker].address]).await.unwrap();
            client.queue("t", "s").unwrap().worker(WorkerOptions::default().label(label).prefetch(prefetch)).await
        })
    };
    let _busy = connect(0, "busy", 2).unwrap();
    rest.wait_for_count("in_flight", 3);
    let idle = connect(1, "idle", 7).unwrap();
    assert!(connect(0, "two\nlines", 1).err().unwrap().message.contains("`label`"));

    let workers = |broker: usize| {
        let mut all = cluster.brokers[broker].get(&format!("{}?workers=true", rest.path)).json(200)["workers"].take();
        Vec::from_iter(
            all.as_array_mut().unwrap().iter().map(|it| json!([it["label"], it["credit"], it["holds"], it["runs"]])),
        )
    };
    let run_of = |offset, count| json!([{"partition": 0, "offset": offset, "count": count}]);
    let expected =
        [json!(["busy", 2, 2, run_of(1, 2)]), json!([null, null, 1, run_of(0, 1)]), json!(["idle", 7, 0, []])];
    assert_eq!([workers(0), workers(1)], [expected.clone(), expected.clone()]);
    let described = run(&mut cli(&cluster, "subscription describe t s")).success();
    let line = |word| described.text().lines().find(|line| line.contains(word)).unwrap().to_owned();
    assert!(line("busy").ends_with(" 0:1-2") && line("single requests").ends_with(" 0:0"), "{}", described.text());
    runtime.block_on(async { drop(idle) });
    wait_until("the idle worker has gone", || workers(0) == expected[..2]);
}

#[test]
fn lists_and_metrics_give_each_topics_rate_and_size_and_each_subscriptions_rate() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic("t", json!({"partitions": 4}));
    let rest = Rest::create(&cluster, "s", json!({}));
    let total = |series: &str| cluster.brokers.iter().filter_map(|it| it.get("/metrics").metric(series)).sum::<f64>();
    let last_cells = |arguments: &str| {
        let output = run(&mut cli(&cluster, arguments)).success();
        Vec::from_iter(
            output
                .text()
                .lines()
                .last()
                .unwrap()
                .split("  ")
                .filter(|it| !it.is_empty())
                .map(|it| it.trim().to_owned()),
        )
    };
    assert_eq!(last_cells("topic list")[7..], ["0", "0 B"]);
    assert_eq!(last_cells("subscription list t")[6], "0");

    // A rate lasts ten seconds, so a slow machine gets new messages to tell of.
    let is_told = |is_told: &dyn Fn() -> bool| {
        publish(&cluster, plain(&["x"; 10]));
        rest.settle("ack", &[vec![rest.next()], rest.receive(100)].concat());
        is_told()
    };
    let is_rate = |cell: &str| cell.parse::<f64>().unwrap() > 0.0;
    wait_until("the topic's rate", || is_told(&|| is_rate(&last_cells("topic list")[7])));
    wait_until("the subscription's", || is_told(&|| is_rate(&last_cells("subscription list t")[6])));
    for series in [
        r#"topic_messages_per_second{topic="t"}"#,
        r#"topic_bytes_per_second{topic="t"}"#,
        r#"subscription_acked_per_second{topic="t",subscription="s"}"#,
    ] {
        wait_until(series, || is_told(&|| total(&format!("tidelog_{series}")) > 0.0));
    }
    let partitions = cluster.broker().get("/v1/topics/t").json(200)["partitions"].take();
    let size_bytes: f64 = partitions.as_array().unwrap().iter().filter_map(|it| it["bookie_bytes"].as_f64()).sum();
    wait_until("the topic's size", || total(r#"tidelog_topic_bookie_bytes{topic="t"}"#) == size_bytes);
}
