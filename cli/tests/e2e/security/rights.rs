//! What each right allows, and the life of a token.

use futures::StreamExt;
use serde_json::json;
use tidelog_client::{ErrorCode, Message, ProducerOptions, SubscriptionChange, WorkerOptions};
use tidelog_env::{Env, rpc};
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::messages_client::MessagesClient;

use super::{ADMIN, Secured};
use crate::harness::{Cluster, Process, run, wait_until};

#[test]
fn each_right_allows_its_own_calls_and_no_others() {
    let secured = Secured::with_orders();
    let tokens =
        ["produce", "consume", "monitor", "admin"].map(|right| secured.token(&format!("{right} --{right} orders*")));
    let calls = [
        ("GET /v1/topics/orders", "", "pcma"),
        ("GET /v1/groups/billing", "", "pcma"),
        ("GET /v1/topics/orders/subscriptions/mail", "", "pcma"),
        ("POST /v1/topics/orders/messages", r#"{"body": "x"}"#, "pa"),
        ("GET /v1/topics/orders?hot_keys=true", "", "ca"),
        ("GET /v1/topics/orders/partitions/0/messages", "", "ca"),
        ("PUT /v1/topics/orders/partitions/0/offsets/billing", r#"{"committed": 1}"#, "ca"),
        ("GET /v1/topics/orders/subscriptions/mail/peek", "", "ca"),
        ("POST /v1/topics/orders/subscriptions/mail/receive", "", "ca"),
        ("POST /v1/topics/orders/subscriptions/mail/purge", "", "a"),
        ("POST /v1/groups/billing/seek", r#"{"to": "latest"}"#, "a"),
        ("PUT /v1/topics/orders.eu", "", "a"),
        ("GET /metrics", "", ""),
        ("GET /v1/tokens", "", ""),
    ];
    for (request, body, allowed) in calls {
        for (token, right) in tokens.iter().zip("pcma".chars()) {
            let status = secured.send(token, request, body).status;
            assert!(
                if allowed.contains(right) { status < 300 } else { status == 403 },
                "{request} by {right}: {status}"
            );
        }
    }
    for token in &tokens {
        assert!(run(&mut secured.cli(token, "topic describe orders")).success().text().contains("MESSAGES"));
    }
    let watcher = secured.token("watcher --monitor *");
    assert_eq!(
        ["GET /metrics", "GET /v1/tokens"].map(|request| secured.send(&watcher, request, "").status),
        [200, 403]
    );

    let billing = secured.token("billing --consume orders --consumer bill*");
    let commit = |group| format!("PUT /v1/topics/orders/partitions/0/offsets/{group}");
    assert_eq!(
        ["billing", "shipping"].map(|it| secured.send(&billing, &commit(it), json!({"committed": 0})).status),
        [204, 403]
    );
    assert_eq!(secured.send(&billing, "POST /v1/topics/orders/subscriptions/mail/receive", "").status, 403);
    assert_eq!(
        secured.send(&billing, "GET /v1/topics/orders/subscriptions", "").json(200),
        json!({"subscriptions": []})
    );
}

#[test]
fn dead_letters_and_groups_are_no_way_into_another_topic() {
    let secured = Secured::with_orders();
    let (team, jobs) = (secured.token("team --admin jobs,jobs.own.*"), "/v1/topics/jobs/subscriptions");
    secured.send(&team, "POST /v1/topics/jobs/messages", json!({"body": "x"})).json(201);
    let refused = |request: &str, body| {
        let reply = secured.send(&team, request, body);
        assert_eq!(reply.status, 403, "{request}: {}", reply.text);
    };
    secured.send(&team, &format!("PUT {jobs}/own"), "").json(201);
    refused(&format!("PUT {jobs}/other"), json!({}));
    refused(&format!("PUT {jobs}/other"), json!({"dead_letter_topic": "orders", "on_exhausted": "drop"}));
    refused(&format!("PATCH {jobs}/own"), json!({"dead_letter_topic": "orders"}));
    secured.send(&team, &format!("PUT {jobs}/other"), json!({"on_exhausted": "drop"})).json(201);
    refused(&format!("PATCH {jobs}/other"), json!({"dead_letter_expired": true}));

    refused("PUT /v1/topics/jobs/partitions/0/offsets/billing", json!({"committed": 0}));
    secured.send(&team, "PUT /v1/topics/jobs/partitions/0/offsets/g", json!({"committed": 0})).json(204);
    refused("POST /v1/groups/g/seek", json!({"to": "latest", "topic": "orders"}));
    secured.send(ADMIN, "POST /v1/topics/jobs.g.group.dlq/messages", json!({"body": "not the team's"})).json(201);
    refused("POST /v1/groups/g/redrive", json!({}));

    let (reader, runtime) = (secured.token("reader --consume orders"), tokio::runtime::Runtime::new().unwrap());
    let queue = runtime.block_on(secured.client(&reader)).queue("orders", "temporary").unwrap();
    let open = |settings| runtime.block_on(queue.worker(WorkerOptions::default().temporary(settings))).map(drop);
    let blocking = SubscriptionChange { max_length: Some(1), overflow: "reject".parse().ok(), ..Default::default() };
    let writing = SubscriptionChange { dead_letter_topic: Some("jobs".into()), ..Default::default() };
    assert_eq!([blocking, writing].map(|it| open(it).unwrap_err().code), [ErrorCode::PermissionDenied; 2]);
    assert_eq!(open(SubscriptionChange::default()), Ok(()));
}

#[test]
fn a_member_is_taken_over_only_with_the_rights_to_all_that_it_reads() {
    let (secured, runtime, dead) =
        (Secured::with_orders(), tokio::runtime::Runtime::new().unwrap(), "orders.g.group.dlq");
    secured.send(ADMIN, &format!("PUT /v1/topics/{dead}"), "").json(201);
    let _member = runtime
        .block_on(async { secured.client(ADMIN).await.join("g", ["orders", dead], Default::default()).await.unwrap() });
    let reader = secured.token("reader --consume orders");
    let group = secured.send(&reader, "GET /v1/groups/g", "").json(200);
    let member_id = u64::from_str_radix(group["members"][0]["id"].as_str().unwrap(), 16).unwrap();
    let hello = v1::join_request::Request::Hello(v1::Hello { group: "g".into(), member_id, ..Default::default() });
    let request = prost::Message::encode_to_vec(&v1::JoinRequest { request: Some(hello) });
    let answer = runtime.block_on(super::walk::call(
        &Env::real(),
        secured.address(),
        &reader,
        "/tidelog.v1.Groups/Join",
        request,
    ));
    assert_eq!(answer.unwrap_err().code(), tonic::Code::PermissionDenied);
}

#[test]
fn revoking_a_token_ends_its_streams_and_long_polls() {
    let (secured, runtime) = (Secured::with_orders(), tokio::runtime::Runtime::new().unwrap());
    let token = secured.token("leaving --produce orders --consume orders");
    let mut commands = ["consume orders", "consume orders --group g", "work orders mail -- cat"]
        .map(|arguments| Process::start(&mut secured.cli(&token, arguments)));
    commands.iter_mut().for_each(|command| drop(command.wait_for_stdout("paid")));
    let (producer, mut fetching) = runtime.block_on(async {
        let producer = secured.client(&token).await.producer("orders", ProducerOptions::default()).await.unwrap();
        producer.send(Message::new("before")).await.unwrap().await.unwrap();
        let fetch = Some(v1::FetchRequest { topic: "orders".into(), ..Default::default() });
        let mut request = tonic::Request::new(v1::FetchStreamRequest { fetch });
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        let mut stub = MessagesClient::new(rpc::channel(&Env::real(), secured.address()).unwrap());
        (producer, stub.fetch_stream(request).await.unwrap().into_inner())
    });
    runtime.block_on(fetching.next()).unwrap().unwrap();

    let (address, bearer) = (secured.address().to_owned(), format!("Bearer {token}"));
    let polling = std::thread::Builder::new().spawn(move || {
        let path = "/v1/topics/orders/partitions/0/messages?offset=2&wait=5m";
        crate::harness::request_with(&address, "GET", path, &[("authorization", &bearer)], b"").unwrap().status
    });
    run(&mut secured.cli(ADMIN, "token revoke leaving")).success();
    assert_eq!(polling.unwrap().join().unwrap(), 401);
    assert_eq!(runtime.block_on(fetching.next()).unwrap().unwrap_err().code(), tonic::Code::Unauthenticated);
    commands.iter_mut().for_each(|command| drop(command.wait().failure(1, &["revoked"])));
    let refused = runtime.block_on(async { producer.send(Message::new("after")).await?.await });
    assert!(refused.unwrap_err().message.contains("revoked"));
    assert_eq!(secured.send(ADMIN, "GET /v1/topics/orders", "").json(200)["partitions"][0]["end"], 2);
}

#[test]
fn tokens_outlive_a_crash_are_kept_as_hashes_and_stay_out_of_the_log() {
    let mut secured = Secured::with_orders();
    let (kept, revoked) = (secured.token("kept --consume orders --max-bytes 1MiB"), secured.token("revoked --admin *"));
    run(&mut secured.cli(ADMIN, "token create kept --admin *")).failure(1, &["there is a token called \"kept\""]);
    run(&mut secured.cli(ADMIN, "token create x --admin a*b")).failure(2, &["neither a name nor a prefix"]);
    run(&mut secured.cli(&revoked, "token revoke revoked")).success();
    secured.0.brokers[0].set_variables(&[("TIDELOG_LOG", "trace".into()), ("TIDELOG_LOG_FORMAT", "json".into())]);
    secured.0.kill_all();
    secured.0.start_all();

    assert_eq!([&kept, &revoked].map(|token| secured.send(token, "GET /v1/caller", "").status), [200, 401]);
    let listed = run(&mut secured.cli(ADMIN, "token list")).success();
    assert!(listed.text().contains("kept  consume orders") && listed.text().contains("1 MiB"), "{}", listed.text());
    run(&mut secured.cli(&kept, "topic delete orders")).failure(1, &["token \"kept\" lacks the admin right"]);
    run(&mut secured.cli("", "topic list")).failure(1, &["needs a token"]);
    let fresh = secured.token("fresh --monitor *");

    let replacement = "the-second-admin-token-of-this-test";
    secured.0.sandbox.write("admin.token", replacement);
    wait_until("the new admin token", || secured.send(replacement, "GET /v1/tokens", "").status == 200);
    assert_eq!(secured.send(ADMIN, "GET /v1/tokens", "").status, 401);

    let (data_dir, log) = (secured.0.brokers[0].data_dir.clone(), secured.0.broker().stop().stderr);
    let lines = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let audit: Vec<_> = lines.map(|line| json!([line["action"], line["on"], line["token"], line["allowed"]])).collect();
    assert!(audit.contains(&json!(["delete topic", "orders", "kept", false])));
    assert!(audit.contains(&json!(["create token", "fresh", "(file)", true])));
    for secret in [ADMIN, replacement, &kept, &revoked, &fresh] {
        assert!(!log.contains(secret));
        run(std::process::Command::new("grep").args(["-rqF", secret, &data_dir])).failure(1, &[]);
    }
}

#[test]
fn an_open_broker_makes_no_tokens() {
    let cluster = Cluster::dev();
    run(&mut cluster.cli(&["token", "create", "later", "--admin", "*"])).failure(1, &["--admin-token-file"]);
}
