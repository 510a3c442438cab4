//! Every REST route and every RPC, with no token, a wrong one and one for other topics. Both lists come from the
//! product, so whatever is added to it is walked too, and fails here unless it refuses or is listed as harmless.
//! `kafka::access` and `signatures` do the same for the other doors.

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use tidelog_env::{Env, rpc};
use tidelog_proto::wire::batch::v1 as batch;
use tidelog_proto::wire::v1;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Code, Status};

use super::{ADMIN, Secured, WRONG};
use crate::harness::in_repository;

/// Any token may call these, and learns nothing of another's topics.
const HARMLESS_ROUTES: [&str; 8] = [
    "GET /v1/deleted",
    "GET /v1/caller/access-key",
    "GET /v1/transactions",
    "GET /v1/topics",
    "GET /v1/groups",
    "GET /v1/cluster",
    "GET /v1/caller",
    "GET /v1/openapi.json",
];
const HARMLESS_RPCS: [&str; 8] = [
    "ListDeleted",
    "GetAccessKey",
    "ListTransactions",
    "ListTopics",
    "ListGroups",
    "GetCluster",
    "GetCaller",
    "ServerReflectionInfo",
];

/// Not even an administrator may call these.
const NODES_RPCS: [&str; 8] = ["Mark", "GetEnds", "Take", "Ask", "ListWorkers", "Measure", "Trim", "PublishPrivate"];

#[test]
fn no_route_lets_a_missing_a_wrong_or_another_topics_token_through() {
    let secured = Secured::with_orders();
    let (other, description) = (secured.token("other --admin other*"), secured.send(ADMIN, "GET /v1/openapi.json", ""));
    let (before, description, mut routes) = (secured.state(), description.json(200), vec!["GET /metrics".to_owned()]);
    for (path, methods) in description["paths"].as_object().unwrap() {
        let parts = path.split('/').map(|part| match part {
            "{topic}" => "orders",
            "{group}" => "billing",
            "{subscription}" => "mail",
            "{transaction}" => "7-1",
            _ if part.starts_with('{') => "0",
            _ => part,
        });
        let path = parts.collect::<Vec<_>>().join("/");
        routes.extend(methods.as_object().unwrap().keys().map(|method| format!("{} {path}", method.to_uppercase())));
    }
    assert!(routes.len() > 40, "{routes:?}");

    for route in routes.iter().map(String::as_str).chain(["GET /v1/no/such/route"]) {
        for token in ["", WRONG, "malformed"] {
            let reply = secured.send(token, route, "");
            assert_eq!((reply.status, reply.headers.contains_key("www-authenticate")), (401, true), "{route}");
        }
    }
    for route in &routes {
        let reply = secured.send(&other, route, body(route));
        if HARMLESS_ROUTES.contains(&route.as_str()) {
            assert!(
                reply.status == 200 && !reply.text.contains(r#""orders""#) && !reply.text.contains("billing"),
                "{route}"
            );
        } else {
            assert_eq!(reply.status, 403, "{route}: {}", reply.text);
        }
    }
    assert_eq!(secured.state(), before);
    for route in &routes {
        assert!(![401, 403].contains(&secured.send(ADMIN, route, body(route)).status), "{route}");
    }
    for open in ["GET /healthz", "GET /readyz", "GET /console/"] {
        assert_eq!(secured.send("", open, "").status, 200, "{open}");
    }
}

/// Only a transaction names its topics in its body.
fn body(route: &str) -> &'static str {
    match route {
        "POST /v1/transactions" => r#"{"publish": {"topic": "orders", "messages": {"body": "forged"}}}"#,
        _ => "",
    }
}

#[test]
fn no_rpc_lets_a_missing_a_wrong_or_another_topics_token_through() {
    let (secured, runtime) = (Secured::with_orders(), tokio::runtime::Runtime::new().unwrap());
    let (other, mut paths) = (
        secured.token("other --admin other*"),
        rpcs(&["v1", "batch/v1", "owner/v1", "queue/v1", "coordinator/v1", "mirror/v1"]),
    );
    paths.extend(["v1", "v1alpha"].map(|it| format!("/grpc.reflection.{it}.ServerReflection/ServerReflectionInfo")));
    assert!(paths.len() > 45, "{paths:?}");
    let call =
        |token: &str, path: &str| runtime.block_on(call(&Env::real(), secured.address(), token, path, request(path)));
    let is_among = |path: &str, names: &[&str]| names.contains(&path.rsplit('/').next().unwrap());
    // A stream of publishes refuses each in an answer of its own.
    let is_denied = |answer: &Result<String, Status>| match answer {
        Ok(answer) => answer.contains("permission_denied"),
        Err(status) => status.code() == Code::PermissionDenied,
    };

    let before = secured.state();
    for path in &paths {
        for token in ["", WRONG] {
            assert_eq!(call(token, path).unwrap_err().code(), Code::Unauthenticated, "{path}");
        }
        match call(&other, path) {
            Ok(answer) if is_among(path, &HARMLESS_RPCS) => {
                assert!(!answer.contains("orders") && !answer.contains("billing"))
            }
            answer => assert!(is_denied(&answer), "{path}: {answer:?}"),
        }
    }
    assert_eq!(secured.state(), before);
    for path in &paths {
        assert_eq!(is_denied(&call(ADMIN, path)), is_among(path, &NODES_RPCS), "{path}");
    }
}

/// The path of every RPC in these folders of `proto/tidelog`.
pub(super) fn rpcs(folders: &[&str]) -> Vec<String> {
    let mut paths = Vec::new();
    for folder in folders {
        for file in std::fs::read_dir(in_repository("proto/tidelog").join(folder)).unwrap() {
            let (text, mut service) = (std::fs::read_to_string(file.unwrap().path()).unwrap(), "");
            for line in text.lines() {
                match line.trim().split([' ', '(']).collect::<Vec<_>>()[..] {
                    ["service", name, ..] => service = name,
                    ["rpc", name, ..] => paths.push(format!("/tidelog.{}.{service}/{name}", folder.replace('/', "."))),
                    _ => {}
                }
            }
        }
    }
    paths
}

/// A request about `orders`, `billing` or `mail`.
fn request(path: &str) -> Vec<u8> {
    let text = |field: u8, text: &str| [&[field << 3 | 2, text.len() as u8], text.as_bytes()].concat();
    let nested = |field: u8, bytes: Vec<u8>| [vec![field << 3 | 2, bytes.len() as u8], bytes].concat();
    let (orders, mail) = (text(1, "orders"), [text(1, "orders"), text(2, "mail")].concat());
    let message = v1::Message { body: Some("forged".into()), ..Default::default() };
    let publish = v1::PublishRequest { topic: "orders".into(), messages: vec![message], ..Default::default() };
    let target = Some(batch::Target { topic: "orders".into(), ..Default::default() });
    let publish_batch = batch::PublishRequest { target: target.clone(), ..Default::default() };
    match path.rsplit_once('.').unwrap().1.split_once('/').unwrap() {
        ("Topics", "ListTopics") | ("Groups", "ListGroups") => Vec::new(),
        ("Cluster", "GetCluster" | "GetTraffic") | ("Tokens", "ListTokens" | "GetCaller") | ("Queues", _) => Vec::new(),
        ("Topics" | "Cluster" | "Tokens" | "Mirrors", _)
        | ("Messages", "Fetch")
        | ("Subscriptions", "ListSubscriptions") => orders,
        ("Messages", "Publish") => publish.encode_to_vec(),
        ("Messages", "PublishStream") => nested(1, publish.encode_to_vec()),
        ("Messages", "FetchStream") => nested(1, orders),
        ("Batches", "Publish") => publish_batch.encode_to_vec(),
        ("Batches", "PublishStream") => nested(2, publish_batch.encode_to_vec()),
        ("Batches", "Fetch") => batch::FetchRequest { target, ..Default::default() }.encode_to_vec(),
        ("Batches", "FetchAhead") => nested(1, batch::FetchRequest { target, ..Default::default() }.encode_to_vec()),
        ("Batches", "GetEnds") => batch::GetEndsRequest { topic_id: 1, ..Default::default() }.encode_to_vec(),
        ("Owners" | "Coordinators", _) => Vec::new(),
        ("Groups", "Join") => nested(1, [text(1, "another"), text(2, "orders")].concat()),
        ("Groups", _) => text(1, "billing"),
        ("Subscriptions", "Work") => nested(1, mail),
        ("Subscriptions", _) => mail,
        ("Transactions", "ListTransactions") => Vec::new(),
        ("Transactions", "Begin") => text(1, "billing"),
        ("Transactions", "ForceAbort") => text(1, "7-1"),
        ("Transactions", "Transact") => {
            let publish = vec![v1::Publication { topic: publish.topic, messages: publish.messages }];
            nested(1, v1::Actions { publish, ..Default::default() }.encode_to_vec())
        }
        ("Transactions", _) => nested(1, text(1, "billing")),
        ("ServerReflection", _) => text(7, "*"),
        _ => panic!("{path} has no request here; add one"),
    }
}

/// The first answer to one request, as text.
pub(super) async fn call(
    env: &Env,
    address: &str,
    token: &str,
    path: &str,
    request: Vec<u8>,
) -> Result<String, Status> {
    let mut client = tonic::client::Grpc::new(rpc::channel(env, address).unwrap());
    let mut request = tonic::Request::new(futures::stream::iter([request]));
    if !token.is_empty() {
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    client.ready().await.map_err(|error| Status::from_error(error.into()))?;
    let answer = client.streaming(request, path.parse().unwrap(), Raw).await?.into_inner().message().await?;
    Ok(String::from_utf8_lossy(&answer.unwrap_or_default()).into_owned())
}

struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, request: Vec<u8>, output: &mut EncodeBuf<'_>) -> Result<(), Status> {
        output.put_slice(&request);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(input.copy_to_bytes(input.remaining())))
    }
}
