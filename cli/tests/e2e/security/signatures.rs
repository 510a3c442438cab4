//! The SQS API on a secured broker. curl signs the requests, by its own implementation of Signature Version 4.

use std::process::Command;

use serde_json::{Value, json};
use tidelog_broker::SQS_ACTIONS;

use super::{ADMIN, Secured};
use crate::harness::{request_with, run};

const QUEUE: &str = "orders--mail";

/// An access key and its secret, with a colon between them.
fn keys_of(secured: &Secured, token: &str) -> String {
    let printed = run(&mut secured.cli(token, "token access-key")).success().text().to_owned();
    let values = ["AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY="].into_iter().zip(printed.lines());
    Vec::from_iter(values.map(|(name, line)| line.strip_prefix(name).unwrap())).join(":")
}

fn curl(secured: &Secured, keys: &str, arguments: &[&str]) -> String {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--noproxy", "*", "--aws-sigv4", "aws:amz:eu-west-1:sqs", "--user", keys]);
    run(curl.args(arguments).arg(format!("http://{}/", secured.address()))).success().text().to_owned()
}

/// Each action finds its parameters among these. Returns the error's code, or else the result.
fn perform(secured: &Secured, keys: &str, action: &str, handle: &str) -> Result<Value, String> {
    let arn = format!("arn:aws:sqs:eu-west-1:000000000000:{QUEUE}");
    let entry = json!({"Id": "a", "MessageBody": "forged", "ReceiptHandle": handle, "VisibilityTimeout": 0});
    let mut body = json!({
        "QueueUrl": QUEUE, "QueueName": if action == "CreateQueue" { "new" } else { QUEUE }, "Entries": [entry],
        "Attributes": {"DelaySeconds": "1"}, "Tags": {"a": "b"}, "TagKeys": ["a"], "SourceArn": arn,
        "Label": "a", "AWSAccountIds": ["1"], "Actions": ["*"],
        "TaskHandle": "eyJ0YXNrSWQiOiIiLCJzb3VyY2VBcm4iOiJhcm46YXdzOnNxczo6Om9yZGVycy0tbWFpbCJ9",
    });
    body.as_object_mut().unwrap().extend(entry.as_object().unwrap().clone());
    let answer = curl(secured, keys, &["-H", &format!("X-Amz-Target: AmazonSQS.{action}"), "-d", &body.to_string()]);
    let answer: Value = serde_json::from_str(&answer).unwrap();
    answer["__type"].as_str().map(|name| name.replace("com.amazonaws.sqs#", "")).map_or(Ok(answer), Err)
}

#[test]
fn no_action_lets_a_caller_through_without_the_right() {
    const ONLY_LOOK: [&str; 6] = [
        "GetQueueUrl",
        "ListQueues",
        "ListDeadLetterSourceQueues",
        "GetQueueAttributes",
        "ListQueueTags",
        "ListMessageMoveTasks",
    ];
    let secured = Secured::with_orders();
    let tokens = [ADMIN.to_owned(), secured.token("other --admin other*"), secured.token("watcher --monitor *")];
    let [admin, other, watcher] = tokens.map(|token| keys_of(&secured, &token));
    let received = perform(&secured, &admin, "ReceiveMessage", "").unwrap();
    let (handle, before) = (received["Messages"][0]["ReceiptHandle"].as_str().unwrap(), secured.state());

    assert_eq!(SQS_ACTIONS.len(), 23);
    for action in SQS_ACTIONS {
        let code = |keys: &str| perform(&secured, keys, action, handle).err();
        assert_eq!(code(&format!("{admin}0")).unwrap(), "SignatureDoesNotMatch", "{action}");
        match *action {
            "ListQueues" => assert_eq!(perform(&secured, &other, action, handle), Ok(json!({}))),
            "CreateQueue" => assert_eq!(code(&other).unwrap(), "AccessDeniedException"),
            _ => assert!(
                ["QueueDoesNotExist", "ResourceNotFoundException"].contains(&&*code(&other).unwrap()),
                "{action}"
            ),
        }
        match *action {
            "CancelMessageMoveTask" => assert_eq!(code(&watcher).unwrap(), "ResourceNotFoundException"),
            _ if ONLY_LOOK.contains(action) => assert_eq!(code(&watcher), None, "{action}"),
            _ => assert_eq!(code(&watcher).unwrap(), "AccessDeniedException", "{action}"),
        }
    }
    assert_eq!(secured.state(), before);
}

#[test]
fn a_signature_covers_the_request_and_ends_with_its_token() {
    let secured = Secured::with_orders();
    let keys = keys_of(&secured, &secured.token("shop --produce orders --consume orders"));
    let form = format!("Action=SendMessage&QueueUrl={QUEUE}&MessageBody=a+b");
    assert!(curl(&secured, &keys, &["-d", &form]).contains("<MessageId>"));

    // curl tells which headers it has sent.
    let trace = secured.0.sandbox.path("trace");
    curl(&secured, &keys, &["-d", &form, "--verbose", "--stderr", &trace]);
    let trace = std::fs::read_to_string(trace).unwrap();
    let sent = |name: &str| trace.lines().find_map(|line| line.strip_prefix(&format!("> {name}: "))).unwrap();
    let replay = |authorization: &str, date: &str, body: &str| {
        let headers = [("x-amz-date", date), ("authorization", authorization)];
        request_with(
            secured.address(),
            "POST",
            "/",
            &headers[..1 + usize::from(!authorization.is_empty())],
            body.as_bytes(),
        )
        .unwrap()
    };
    let (authorization, date) = (sent("Authorization"), sent("X-Amz-Date"));
    assert_eq!(replay(authorization, date, &form).status, 200);
    let refused = [
        (replay(authorization, date, &format!("{form}c")), 403, "SignatureDoesNotMatch"),
        (replay(authorization, "20200101T000000Z", &form), 403, "Signature expired"),
        (replay(&authorization.replace("=host;", "="), date, &form), 400, "IncompleteSignature"),
        (replay(&authorization.replace("Credential=", "Credential=A"), date, &form), 403, "InvalidClientTokenId"),
        (replay(&format!("Bearer {ADMIN}"), date, &form), 400, "IncompleteSignature"),
        (replay("", date, &form), 403, "MissingAuthenticationToken"),
    ];
    for (reply, status, cause) in refused {
        assert!(reply.status == status && reply.text.contains(cause), "{cause}: {}", reply.text);
    }

    run(&mut secured.cli(ADMIN, "token revoke shop")).success();
    assert!(curl(&secured, &keys, &["-d", &form]).contains("InvalidClientTokenId"));
}
