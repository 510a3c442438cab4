//! The gRPC API, through the generated clients and through grpcurl.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tidelog_env::{Env, rpc};
use tidelog_proto::batch::{BatchBuilder, Compression};
use tidelog_proto::wire::batch::v1 as batch_v1;
use tidelog_proto::wire::batch::v1::batches_client::BatchesClient;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::messages_client::MessagesClient;
use tidelog_proto::wire::v1::publish_stream_response::Outcome;
use tidelog_proto::wire::v1::topics_client::TopicsClient;
use tidelog_proto::{Error, ErrorCode, Message, Offset, Timestamp};
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::harness::{Cluster, Node};
use crate::steps::grpcurl;

fn channel(broker: &Node) -> Channel {
    rpc::channel(&Env::real(), &broker.address).unwrap()
}

fn two_brokers() -> Cluster {
    let cluster = Cluster::start(1, 1, 2);
    cluster.create_topic("orders", json!({"replicas": 1}));
    cluster
}

fn publish(bodies: impl IntoIterator<Item = impl ToString>) -> v1::PublishRequest {
    let message = |body: String| v1::Message { body: Some(body.into()), ..v1::Message::default() };
    let messages = bodies.into_iter().map(|body| message(body.to_string())).collect();
    v1::PublishRequest { topic: "orders".to_owned(), messages, ..v1::PublishRequest::default() }
}

fn publish_batch(bodies: impl IntoIterator<Item = Bytes>, compression: Compression) -> batch_v1::PublishRequest {
    let mut builder = BatchBuilder::default();
    bodies.into_iter().for_each(|body| builder.push(&Message::new(body), Timestamp(1)));
    let target = batch_v1::Target { topic: "orders".to_owned(), ..batch_v1::Target::default() };
    batch_v1::PublishRequest { target: Some(target), batch: builder.finish(compression, None).into(), acks: 0 }
}

fn fetch_from(offset: u64) -> v1::FetchRequest {
    let from = Some(v1::fetch_request::From::Offset(offset));
    v1::FetchRequest { topic: "orders".to_owned(), from, ..v1::FetchRequest::default() }
}

fn numbers(fetched: &v1::FetchResponse) -> Vec<u64> {
    fetched.messages.iter().map(|message| str::from_utf8(message.body()).unwrap().parse().unwrap()).collect()
}

async fn next_numbers(answers: &mut Streaming<v1::FetchStreamResponse>) -> Vec<u64> {
    numbers(&answers.message().await.unwrap().unwrap().fetched.unwrap())
}

/// Asserts that the status has Tidelog's own code, and that its message names the `cause`.
#[track_caller]
fn assert_refused(status: Status, code: ErrorCode, cause: &str) {
    let error = Error::from_write(&status);
    assert!(error.code == code && error.message.contains(cause), "{code:?} for {cause:?} is not {status:?}");
}

#[tokio::test]
async fn topics_are_created_changed_listed_and_deleted() {
    let cluster = Cluster::dev();
    let mut topics = TopicsClient::new(channel(cluster.broker()));
    let partitions = |count| Some(v1::TopicSettings { partitions: Some(count), ..v1::TopicSettings::default() });
    for (name, created) in [("b", true), ("a", true), ("a", false)] {
        let request = v1::CreateTopicRequest { name: name.to_owned(), settings: partitions(2) };
        assert_eq!(topics.create_topic(request).await.unwrap().into_inner().created, created);
    }
    let grown = topics.update_topic(v1::UpdateTopicRequest { name: "a".to_owned(), settings: partitions(3) }).await;
    assert_eq!(grown.unwrap().into_inner().topic.unwrap().partitions[2].end, Some(0));

    let get = |for_publishing| v1::GetTopicRequest {
        name: "c".to_owned(),
        without_ends: true,
        for_publishing,
        ..Default::default()
    };
    assert_refused(topics.get_topic(get(false)).await.unwrap_err(), ErrorCode::TopicNotFound, "\"c\"");
    let partition = topics.get_topic(get(true)).await.unwrap().into_inner().topic.unwrap().partitions.remove(0);
    assert_eq!((&partition.owner, partition.end), (&cluster.broker().address, None));

    topics.delete_topic(v1::DeleteTopicRequest { name: "b".to_owned(), erase: false }).await.unwrap();
    for (after, expected) in [("", &["a", "c"][..]), ("a", &["c"])] {
        let page =
            topics.list_topics(v1::ListTopicsRequest { page_token: after.to_owned() }).await.unwrap().into_inner();
        assert_eq!(page.topics.iter().map(|topic| &topic.name).collect::<Vec<_>>(), expected);
        assert_eq!(page.next_page_token, "");
    }
}

#[tokio::test]
async fn a_producers_resend_gets_its_first_offsets_also_across_a_take_over() {
    let cluster = two_brokers();
    let client = MessagesClient::new(channel(cluster.non_owner("orders", 0)));
    let send = async |sequence: u32| {
        let request = v1::PublishRequest {
            producer: Some(v1::Producer { id: 7, sequence, partitions: 0 }),
            ..publish([sequence, sequence + 1])
        };
        let results = client.clone().publish(request).await?.into_inner().results;
        Ok::<_, Status>(results.iter().map(|result| (result.offset(), result.duplicate)).collect::<Vec<_>>())
    };
    assert_eq!(send(0).await.unwrap(), [(0, false), (1, false)]);
    assert_eq!(send(2).await.unwrap(), [(2, false), (3, false)]);
    assert_eq!(send(0).await.unwrap(), [(0, true), (1, true)]);
    assert_eq!(Error::from_write(&send(6).await.unwrap_err()).code, ErrorCode::OutOfOrderSequence);

    cluster.owner("orders", 0).kill();
    cluster.owner("orders", 0);
    assert_eq!(send(2).await.unwrap(), [(2, true), (3, true)]);
    assert_eq!(numbers(client.clone().fetch(fetch_from(0)).await.unwrap().get_ref()), [0, 1, 2, 3]);
}

#[tokio::test]
async fn a_publish_stream_keeps_its_order_and_goes_on_after_a_refusal() {
    let cluster = two_brokers();
    // The first stream has more requests than may be unanswered at once.
    for (range, broker) in [(0..3_000, cluster.owner("orders", 0)), (3_000..3_050, cluster.non_owner("orders", 0))] {
        let mut client = MessagesClient::new(channel(broker));
        let expected: Vec<u64> = range.collect();
        let mut requests: Vec<_> = expected.iter().map(|number| publish([number])).collect();
        requests.insert(5, publish([0; 0]));
        let requests =
            futures::stream::iter(requests).map(|request| v1::PublishStreamRequest { publish: Some(request) });
        let answers = client.publish_stream(requests).await.unwrap().into_inner();
        let offsets = answers.map_ok(|answer| match answer.outcome.unwrap() {
            Outcome::Published(published) => Ok(published.results[0].offset()),
            Outcome::Error(error) => Err(error.code),
        });
        let mut offsets: Vec<_> = offsets.try_collect().await.unwrap();
        assert_eq!(offsets.remove(5).unwrap_err(), "invalid_argument");
        assert_eq!(offsets.into_iter().map(Result::unwrap).collect::<Vec<_>>(), expected);

        let fetched = client.fetch(v1::FetchRequest { max_messages: 10_000, ..fetch_from(expected[0]) }).await.unwrap();
        assert_eq!(numbers(fetched.get_ref()), expected);
    }
}

#[tokio::test]
async fn a_batch_stream_answers_every_tag_and_stores_in_order() {
    let cluster = two_brokers();
    let mut client = BatchesClient::new(channel(cluster.non_owner("orders", 0)));
    let requests = futures::stream::iter(0..200).map(|tag| {
        let batch = publish_batch(vec![Bytes::from(vec![0; 30_000]); 2], Compression::None);
        batch_v1::PublishStreamRequest { tag, publish: Some(batch) }
    });
    let answers: Vec<_> = client.publish_stream(requests).await.unwrap().into_inner().try_collect().await.unwrap();
    assert_eq!(answers.len(), 200);
    for answer in answers {
        let published = batch_v1::PublishResponse { first_offset: answer.tag * 2, ..Default::default() };
        assert_eq!(answer.outcome, Some(batch_v1::publish_stream_response::Outcome::Published(published)));
    }

    // The client's default limit of 4 MiB holds for the answer.
    let fetch = v1::FetchRequest { max_messages: 400, ..fetch_from(1) };
    let fetched = MessagesClient::new(channel(cluster.broker())).fetch(fetch).await.unwrap().into_inner();
    assert!((100..140).contains(&fetched.messages.len()), "{}", fetched.messages.len());
    assert_eq!((fetched.next_offset, fetched.end), (1 + fetched.messages.len() as u64, 400));
}

#[tokio::test]
async fn a_fetch_stream_follows_its_partition_through_a_take_over() {
    let cluster = two_brokers();
    let broker = cluster.non_owner("orders", 0);
    let mut client = MessagesClient::new(channel(broker));
    let fetch = Some(v1::FetchRequest { max_messages: 2, ..fetch_from(0) });
    let mut answers = client.fetch_stream(v1::FetchStreamRequest { fetch }).await.unwrap().into_inner();
    assert_eq!(next_numbers(&mut answers).await, [0; 0]);

    let compressed = publish_batch((0..3).map(|number| format!("{number:01000}").into()), Compression::Zstd);
    BatchesClient::new(channel(broker)).publish(compressed).await.unwrap();
    assert_eq!([next_numbers(&mut answers).await, next_numbers(&mut answers).await], [vec![0, 1], vec![2]]);

    cluster.owner("orders", 0).kill();
    cluster.owner("orders", 0);
    client.publish(publish([3])).await.unwrap();
    assert_eq!(next_numbers(&mut answers).await, [3]);

    broker.send("DELETE", "/v1/topics/orders", "").json(204);
    assert_refused(answers.message().await.unwrap_err(), ErrorCode::TopicNotFound, "");
}

#[tokio::test]
async fn fetches_that_are_sent_ahead_each_go_on_where_the_last_has_ended() {
    let cluster = two_brokers();
    let mut batches = BatchesClient::new(channel(cluster.broker()));
    for _ in 0..4 {
        batches.publish(publish_batch([Bytes::new(), Bytes::new()], Compression::None)).await.unwrap();
    }
    let one_batch_from = |offset: Option<u64>| {
        let target = Some(batch_v1::Target { topic: "orders".to_owned(), ..batch_v1::Target::default() });
        let from = offset.map(batch_v1::fetch_request::From::Offset);
        let fetch = Some(batch_v1::FetchRequest { target, from, max_bytes: 1, ..batch_v1::FetchRequest::default() });
        batch_v1::FetchAheadRequest { fetch }
    };
    let requests = [None, None, Some(5), None, None, Some(9), Some(0)].map(one_batch_from);
    let mut answers = batches.fetch_ahead(futures::stream::iter(requests)).await.unwrap().into_inner();

    for expected in [(0, vec![0]), (2, vec![2]), (5, vec![4]), (6, vec![6]), (8, vec![])] {
        let fetched = answers.message().await.unwrap().unwrap().fetched.unwrap();
        assert_eq!((fetched.offset, fetched.batches.iter().map(|stored| stored.first_offset).collect()), expected);
    }
    assert_refused(answers.message().await.unwrap_err(), ErrorCode::OffsetOutOfRange, "9");
}

#[tokio::test]
async fn a_bad_request_names_its_cause_and_stores_nothing() {
    let cluster = two_brokers();
    let broker = cluster.non_owner("orders", 0);
    let mut client = MessagesClient::new(channel(broker));
    let with_producer = v1::PublishRequest { producer: Some(v1::Producer::default()), ..publish([1]) };
    let cases = [
        (v1::PublishRequest { topic: "a b".to_owned(), ..publish([1]) }, ErrorCode::InvalidArgument, "topic name"),
        (v1::PublishRequest { acks: 9, ..publish([1]) }, ErrorCode::InvalidArgument, "`acks`"),
        (v1::PublishRequest { acks: v1::Acks::One.into(), ..with_producer }, ErrorCode::InvalidArgument, "MAJORITY"),
        (publish(["good", &"x".repeat((8 << 20) + 1)]), ErrorCode::TooLarge, "message 1"),
        (publish(vec!["x".repeat(7 << 20); 5]), ErrorCode::TooLarge, "32 MiB"),
    ];
    for (request, code, cause) in cases {
        assert_refused(client.publish(request).await.unwrap_err(), code, cause);
    }

    let bomb = publish_batch(vec![Bytes::from(vec![0; 1 << 20]); 64], Compression::Zstd);
    let cut = batch_v1::PublishRequest { batch: bomb.batch.slice(..100), ..bomb.clone() };
    let mut batches = BatchesClient::new(channel(broker));
    assert_refused(batches.publish(bomb).await.unwrap_err(), ErrorCode::TooLarge, "uncompressed");
    assert_refused(batches.publish(cut).await.unwrap_err(), ErrorCode::InvalidArgument, "malformed");

    let out_of_range = client.fetch(fetch_from(1)).await.unwrap_err();
    assert_eq!(out_of_range.code(), Code::OutOfRange);
    assert_eq!(Error::from_read(&out_of_range).offsets, Some(Offset(0)..Offset(0)));
    assert_eq!(client.publish(publish([1])).await.unwrap().into_inner().results[0].offset, Some(0));
}

#[test]
fn bytes_that_no_generated_client_sends_are_refused_by_name() {
    let cluster = Cluster::dev();
    // A call that fails at once has its status in the headers, so plain HTTP can make it.
    let call = |request: &[u8]| {
        let framed = [&[0][..], &(request.len() as u32).to_be_bytes(), request].concat();
        Status::from_header_map(&cluster.broker().send("POST", "/tidelog.v1.Messages/Publish", framed).headers).unwrap()
    };
    assert_refused(call(b"\x12\x7fcut"), ErrorCode::InvalidArgument, "malformed");
    assert_refused(call(&b"\x7b".repeat(100_000)), ErrorCode::InvalidArgument, "recursion limit");
    assert_refused(call(&b"\x12\x00".repeat(16 << 20)), ErrorCode::TooLarge, "100000 messages");
    assert_eq!(cluster.broker().get("/v1/topics").json(200), json!({"topics": []}));

    let url = format!("http://{}/tidelog.v1.Nothing/Get", cluster.broker().address);
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let unknown = agent.post(url).content_type("application/grpc").send_empty().unwrap();
    assert_eq!(Status::from_header_map(unknown.headers()).unwrap().code(), Code::Unimplemented);
}

/// It knows nothing of Tidelog, and talks to a broker that does not own the partition.
#[test]
fn grpcurl_publishes_and_fetches_by_reflection() {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic("orders", "{}");
    let address = &cluster.non_owner("orders", 0).address;
    let call = |method, request: Value| -> Value {
        serde_json::from_str(grpcurl(&["-emit-defaults", "-d", &request.to_string(), address, method]).text()).unwrap()
    };
    let services = ["Cluster", "Groups", "Messages", "Subscriptions", "Tokens", "Topics"];
    assert!(grpcurl(&[address, "list"]).text().contains(&services.map(|name| format!("tidelog.v1.{name}")).join("\n")));
    assert_eq!(call("grpc.health.v1.Health/Check", json!({}))["status"], "SERVING");
    assert_eq!(call("tidelog.v1.Cluster/GetCluster", json!({}))["nodes"].as_array().unwrap().len(), 6);

    let publish = json!({"topic": "orders", "messages": [{"body": "cGFpZA==", "headers": [{"name": "by"}]}]});
    assert_eq!(call("tidelog.v1.Messages/Publish", publish)["results"][0]["offset"], "0");
    let message = &call("tidelog.v1.Messages/Fetch", json!({"topic": "orders"}))["messages"][0];
    assert_eq!((&message["body"], &message["headers"]), (&json!("cGFpZA=="), &json!([{"name": "by"}])));
}
