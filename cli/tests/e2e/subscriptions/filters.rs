//! Changing a subscription's filter.

use super::*;
use crate::steps::cli;

fn publish_both(cluster: &Cluster, round: &str) {
    publish(cluster, json!(["eu", "us"].map(|key| json!({"key": key, "body": format!("{key}-{round}")}))));
}

#[test]
fn a_message_is_held_to_the_filter_of_its_time_through_a_restart_and_to_the_present_one_after_a_seek() {
    let cluster = with_topic(json!({}));
    let rest = Rest::create(&cluster, "s", json!({"filter": {"key": "eu"}}));
    for (round, filter) in [("1", r#"{"key":"us"}"#), ("2", "{}"), ("3", r#"{"key":"eu"}"#)] {
        publish_both(&cluster, round);
        run(&mut cli(&cluster, &format!("subscription alter t s --filter {filter}"))).success();
    }
    publish_both(&cluster, "4");
    cluster.kill_all();
    cluster.start_all();

    let drain = |count| {
        let messages = Vec::from_iter((0..count).map(|_| rest.next()));
        rest.settle("ack", &messages);
        assert_eq!(rest.counts(["backlog", "removed"]), [0, 0]);
        bodies(&messages).join(" ")
    };
    assert_eq!(drain(5), "eu-1 us-2 eu-3 us-3 eu-4");
    assert_eq!([0, 1, 2, 3].map(|offset| rest.state_of(offset)), ["settled", "filtered", "filtered", "settled"]);
    assert_eq!(rest.post("seek", json!({"to": "earliest", "dry_run": true}), 200)["repeated"], 4);
    rest.post("seek", json!({"to": "earliest"}), 204);
    assert_eq!(drain(4), "eu-1 eu-2 eu-3 eu-4");
}

#[test]
fn a_seek_owns_up_to_the_backlog_that_a_new_filter_leaves_out() {
    let cluster = with_topic(json!({}));
    let rest = Rest::create(&cluster, "s", json!({"filter": {"key": "eu"}}));
    ["1", "2"].into_iter().for_each(|round| publish_both(&cluster, round));
    rest.alter(json!({"filter": {"key": "us"}}));
    assert_eq!(rest.post("seek", json!({"to": "earliest", "dry_run": true}), 200)["skipped"], 2);
    rest.post("seek", json!({"to": "earliest"}), 204);
    assert_eq!(bodies(&[rest.next(), rest.next()]), ["us-1", "us-2"]);
    assert_eq!(rest.counts(["purged", "backlog"]), [2, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_behind_an_open_transaction_keeps_the_filter_under_which_it_was_confirmed() {
    let cluster = with_topic(json!({}));
    let rest = Rest::create(&cluster, "s", json!({"filter": {"key": "eu"}}));
    let client = tidelog_client::Client::connect(cluster.servers()).await.unwrap();
    let mut transactor = client.transactor(Default::default()).await.unwrap();
    let mut transaction = transactor.begin().await.unwrap();
    transaction.publish("t", [tidelog_client::Message::new("eu-0").with_key("eu")]).await.unwrap();
    publish_both(&cluster, "1");
    rest.alter(json!({"filter": {"key": "us"}}));
    publish_both(&cluster, "2");
    transaction.commit().await.unwrap();
    assert_eq!(bodies(&[rest.next(), rest.next(), rest.next()]), ["eu-0", "eu-1", "us-2"]);
    assert_eq!(rest.counts(["backlog"]), [3]);
}
