//! Looking at dead letters, and redriving some of them.

use super::*;
use crate::steps::cli;

/// Makes dead letters of the messages `0..count`, in order. Every third has timed out, and keys alternate.
fn bury(cluster: &Cluster, rest: &Rest<'_>, count: u64) {
    for number in 0..count {
        let key = ["even", "odd"][number as usize % 2];
        publish(cluster, json!({"key": key, "body": number.to_string(), "partition": number % 3}));
        let reason = if number % 3 == 0 { "the database timed out" } else { "bad address" };
        rest.post("reject", json!({"receipts": receipts([&rest.next()]), "reason": reason}), 204);
        rest.wait_for_count("dead_lettered", number + 1);
    }
}

/// The bodies of the next messages, sorted. They are acked.
fn take(rest: &Rest<'_>, count: usize) -> String {
    let messages = Vec::from_iter((0..count).map(|_| rest.next()));
    rest.settle("ack", &messages);
    rest.wait_for_count("backlog", 0);
    let mut bodies = bodies(&messages);
    bodies.sort_unstable();
    bodies.join(" ")
}

fn letters(rest: &Rest<'_>, query: &str) -> Value {
    rest.cluster.broker().get(&format!("{}/peek?dead_letters=true&{query}", rest.path)).json(200)
}

#[test]
fn a_redrive_takes_the_letters_of_a_reason_a_key_a_time_or_a_count_and_leaves_the_others() {
    let cluster = with_topic(json!({"partitions": 3}));
    cluster.create_topic("dead", json!({"partitions": 2}));
    let rest = Rest::create(&cluster, "s", json!({"dead_letter_topic": "dead"}));
    bury(&cluster, &rest, 10);
    let (mut all, mut query) = (Vec::new(), "max=4".to_owned());
    for is_last in [false, false, true] {
        let page = letters(&rest, &query);
        all.extend(page["messages"].as_array().unwrap().clone());
        assert_eq!(page["next_page_token"].is_null(), is_last);
        query = format!("max=4&page_token={}", page["next_page_token"].as_str().unwrap_or_default());
    }
    assert_eq!(bodies(&all).concat(), "9876543210");
    assert_eq!([&all[0]["topic"], &all[0]["explanation"]], ["dead", "rejected: the database timed out"]);

    let time = |number: usize| all[9 - number]["timestamp"].as_str().unwrap();
    let redrive =
        |flags: &str| run(&mut cli(&cluster, &format!("subscription redrive t s {flags}"))).success().text().to_owned();
    assert_eq!(redrive("--reason timed --dry-run"), "this would give 4 messages back\n");
    for (flags, expected) in [
        ("--reason timed --key odd", "3 9"),
        (&*format!("--since {} --until {}", time(4), time(6)), "4 5"),
        ("--count 3 --since -1h", "0 1 2"),
        ("--key even", "6 8"),
    ] {
        let count = expected.split(' ').count();
        assert_eq!(redrive(flags), format!("gave {count} messages back\n"), "{flags}");
        assert_eq!(take(&rest, count), expected, "{flags}");
    }
    assert_eq!(redrive("--reason nothing-has-this"), "gave 0 messages back\n");
    let shown = run(&mut cli(&cluster, "subscription peek t s --dead-letters")).success();
    assert!(
        shown.text().lines().count() == 2 && shown.text().contains(r#""rejected: bad address"  1         "odd"  "7""#),
        "{}",
        shown.text()
    );
    for void in [json!({"reason": ""}), json!({"count": 0}), json!({"letters": []}), json!({"since": "today"})] {
        rest.post("redrive", void, 400);
    }
    assert_eq!(rest.counts(["dead_lettered"]), [1]);
}

#[test]
fn a_redrive_at_a_rate_takes_each_letter_once_though_it_dies_again() {
    for settings in [json!({}), json!({"mode": "fifo", "on_exhausted": "block_key"})] {
        let cluster = with_topic(json!({}));
        let rest = Rest::create(&cluster, "s", settings);
        publish(
            &cluster,
            (0..6).map(|number| json!({"key": number.to_string(), "body": number.to_string()})).collect(),
        );
        (0..6).for_each(|_| rest.settle("reject", [&rest.next()]));
        wait_until("all have failed", || rest.counts(["dead_lettered", "blocked"]).iter().sum::<u64>() == 6);

        let began = tokio::time::Instant::now();
        let mut redrive = Process::start(&mut cli(&cluster, "subscription redrive t s --rate 4"));
        let again = Vec::from_iter((0..6).map(|_| rest.next()).inspect(|it| rest.settle("reject", [it])));
        assert_eq!(
            (redrive.wait().success().text(), bodies(&again).concat()),
            ("gave 6 messages back\n", "012345".to_owned())
        );
        // However fast the machine is, five pauses lie between six letters.
        assert!(began.elapsed().as_millis() >= 1_250);
    }
}

#[test]
fn dead_letters_are_shown_only_to_who_may_read_their_topic() {
    use crate::security::{ADMIN, Secured};
    let (secured, mail) = (Secured::with_orders(), "/v1/topics/orders/subscriptions/mail");
    let received = secured.send(ADMIN, &format!("POST {mail}/receive"), json!({"wait": "20s"})).json(200);
    secured
        .send(ADMIN, &format!("POST {mail}/reject"), json!({"receipts": [received["messages"][0]["receipt"]]}))
        .json(204);
    let peek = |token: &str| secured.send(token, &format!("GET {mail}/peek?dead_letters=true"), "");
    wait_until("the letter", || peek(ADMIN).json(200)["messages"][0]["body"] == "paid");
    let tokens = ["narrow --consume orders", "wide --consume orders --consume orders.mail.dlq"];
    assert_eq!(tokens.map(|token| peek(&secured.token(token)).status), [403, 200]);
}
