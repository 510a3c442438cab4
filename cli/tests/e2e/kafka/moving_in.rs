//! `tidelog mirror` from a real Kafka.

use serde_json::{Value, json};

use super::{python, real};
use crate::harness::{Cluster, Process, run, wait_until};
use crate::steps::cli;

#[test]
fn a_consumer_of_a_real_kafka_is_cut_over_and_goes_on_at_its_offset() {
    let cluster = Cluster::dev();
    let secured = cluster.sandbox.address();
    let (_kafka, address) = real::start(&cluster.sandbox, |[address, controller]| {
        let listeners = format!("PLAINTEXT://{address},CONTROLLER://{controller},SASL_PLAINTEXT://{secured}");
        let login = "org.apache.kafka.common.security.scram.ScramLoginModule required;";
        vec![
            format!("listeners={listeners}"),
            format!("advertised.listeners={listeners}"),
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT"
                .to_owned(),
            "sasl.enabled.mechanisms=SCRAM-SHA-512".to_owned(),
            format!("listener.name.sasl_plaintext.scram-sha-512.sasl.jaas.config={login}"),
            "log.cleaner.backoff.ms=100".to_owned(),
        ]
    });
    let step = |at: &str, function: &str| {
        let output = run(python(&cluster, "moving_in", function).env("KAFKA", at)).success();
        Vec::from_iter(output.text().lines().map(str::to_owned))
    };
    step(&address, "make_history");
    let mut read = step(&address, "consume_some");

    let flags = |password: &str| {
        let file = cluster.sandbox.write("password", password);
        format!("--from-kafka {secured} --from-user mirror --from-password-file {file} --topics *")
    };
    run(&mut cli(&cluster, &format!("mirror {}", flags("wrong"))))
        .failure(1, &["the login has failed", "invalid credentials"]);
    let flags = flags("\u{feff}a secret\r\n");
    let ask = |what: &str| run(&mut cli(&cluster, &format!("mirror {what} {flags} --json")));
    let has_caught_up = || {
        let status: Value = serde_json::from_str(ask("status").success().text()).unwrap();
        status["topics"].as_array().unwrap().iter().all(|it| it["lag"] == 0)
    };
    let mirror = Process::start(&mut cli(&cluster, &format!("mirror {flags}")));
    wait_until("the history to be copied", has_caught_up);
    let mut open = Process::start(python(&cluster, "moving_in", "go_on").env("KAFKA", &address));
    let input = open.stdin();
    open.wait_for_stdout("open");
    drop(mirror);
    ask("cut-over").failure(1, &["has an open transaction", "nothing has been cut over"]);
    drop(input);
    open.wait().success();
    read.extend(step(&address, "consume_some"));

    let done: Value = serde_json::from_str(ask("cut-over").success().text()).unwrap();
    assert_eq!(done, json!({"topics": ["orders", "prices"], "groups": ["billing"], "groups_left_alone": []}));
    let tidelog = cluster.bootstrap();
    let (rest, all) = (step(&tidelog, "consume_the_rest"), step(&address, "read_everything"));
    assert!(!rest.is_empty() && all.iter().all(|line| !line.contains("aborted")));
    read.extend(rest);
    read.sort();
    assert!(read == all, "{} messages were read, of {}", read.len(), all.len());
    assert!(step(&tidelog, "read_everything") == all);
    assert_eq!(step(&tidelog, "show_bounds"), step(&address, "show_bounds"));
    let described = |topic: &str| cluster.broker().get(&format!("/v1/topics/{topic}")).json(200);
    let counted = described("orders")["messages"].as_u64().unwrap() + described("prices")["messages"].as_u64().unwrap();
    assert_eq!((counted as usize, &described("prices")["compact"]), (all.len(), &json!(true)));
}
