//! What a dry run has shown is what is done, and all of it is in some total.

use super::*;

fn many(count: usize) -> Value {
    plain(&vec!["m"; count])
}

#[test]
fn a_bounded_purge_or_redrive_leaves_the_letters_that_came_after_its_dry_run() {
    let cluster = with_topic(json!({"partitions": 3}));
    let queue = Rest::create(&cluster, "s", json!({}));
    publish(&cluster, many(1));
    queue.reject_all(1);
    let purge = queue.post("purge", json!({"dead_letters": true, "dry_run": true}), 200);
    publish(&cluster, many(10));
    queue.reject_all(10);
    let redrive = queue.post("redrive", json!({"dry_run": true}), 200);
    publish(&cluster, many(10));
    queue.reject_all(10);
    assert_eq!((&purge["purged"], &redrive["redriven"]), (&json!(1), &json!(11)));

    queue.post("redrive", json!({"bound": purge["bound"]}), 409);
    queue.post("purge", json!({"bound": purge["bound"]}), 409);
    ["", "?"].into_iter().for_each(|bound| _ = queue.post("purge", json!({"bound": bound}), 400));
    assert_eq!(queue.post("purge", json!({"dead_letters": true, "bound": purge["bound"]}), 200), json!({"purged": 1}));
    assert_eq!(queue.post("redrive", json!({"bound": redrive["bound"]}), 200), json!({"redriven": 10}));
    assert_eq!(queue.counts(["backlog", "dead_lettered", "purged"]), [10, 10, 1]);
}

#[test]
fn a_bounded_purge_or_seek_leaves_the_messages_that_came_after_its_dry_run() {
    let cluster = with_topic(json!({"partitions": 2}));
    let (purged, sought) = (Rest::create(&cluster, "s", json!({})), Rest::create(&cluster, "other", json!({})));
    let nothing = purged.post("purge", json!({"dry_run": true}), 200);
    publish(&cluster, many(5));
    sought.settle("ack", &sought.receive(2));
    let purge = purged.post("purge", json!({"dry_run": true}), 200);
    let [back, forth] = ["earliest", "latest"].map(|to| sought.post("seek", json!({"to": to, "dry_run": true}), 200));
    let moves = [&back["skipped"], &back["repeated"], &forth["skipped"], &forth["repeated"]];
    assert_eq!((&purge["purged"], moves.map(|it| it.as_u64().unwrap())), (&json!(5), [0, 2, 3, 0]));
    (0..2).for_each(|_| publish(&cluster, many(250)));

    assert_eq!(purged.post("purge", json!({"bound": nothing["bound"]}), 200), json!({"purged": 0}));
    assert_eq!(purged.post("purge", json!({"bound": purge["bound"]}), 200), json!({"purged": 5}));
    sought.post("seek", json!({"to": forth["to"]}), 204);
    assert_eq!([purged, sought].map(|it| it.counts(["backlog", "purged", "acked"])), [[500, 5, 0], [500, 3, 2]]);
}
