//! The Rust client against real processes.

use std::collections::BTreeMap;
use std::time::Duration;

use tidelog_client::{
    Acks, Client, Compression, Consumer, ConsumerOptions, ErrorCode, Message, Offset, Position, Producer,
    ProducerOptions, SettingsChange, StoredMessage, Timestamp, limits,
};

use crate::harness::{Cluster, Node};

/// Far longer than any step takes. It turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

fn partitions(count: u32) -> SettingsChange {
    SettingsChange { partitions: Some(count), ..SettingsChange::default() }
}

/// A client that is given just `broker`, and a producer for a fresh topic `t`.
async fn start(broker: &Node, settings: SettingsChange) -> (Client, Producer) {
    let client = Client::connect([&broker.address]).await.unwrap();
    assert!(client.create_topic("t", settings).await.unwrap().created);
    let producer = client.producer("t", ProducerOptions::default()).await.unwrap();
    (client, producer)
}

async fn take(consumer: &mut Consumer, count: usize) -> Vec<StoredMessage> {
    let mut messages = Vec::new();
    while messages.len() < count
        && let Some(stored) = tokio::time::timeout(PATIENCE, consumer.next()).await.unwrap().unwrap()
    {
        messages.push(stored);
    }
    messages
}

async fn read_to_end(client: &Client, options: ConsumerOptions) -> Vec<StoredMessage> {
    take(&mut client.consumer("t", options.until_end(true)).await.unwrap(), usize::MAX).await
}

fn numbered(number: u32) -> Message {
    Message::new(number.to_string())
}

fn numbers(messages: &[StoredMessage]) -> Vec<u32> {
    let number = |stored: &StoredMessage| str::from_utf8(stored.message.body.as_ref()?).ok()?.parse().ok();
    messages.iter().map(|stored| number(stored).unwrap()).collect()
}

async fn send_all(producer: &Producer, messages: impl IntoIterator<Item = Message>) {
    for message in messages {
        producer.send(message).await.unwrap();
    }
    producer.flush().await.unwrap();
}

#[tokio::test]
async fn messages_come_back_whole_at_their_offsets_under_every_codec_and_acks() {
    let cluster = Cluster::dev();
    let (client, _) = start(cluster.broker(), partitions(1)).await;
    let mut consumer = client.consumer("t", ConsumerOptions::default()).await.unwrap();
    let mut messages = vec![
        Message::new("paid ".repeat(100)).with_key("order-7").with_header("trace", vec![0xff, 0]),
        Message::tombstone("order-8"),
        Message::new(vec![7; limits::MESSAGE_BYTES]),
        Message::new(""),
    ];
    messages.iter_mut().for_each(|message| message.timestamp = Some(Timestamp(1_700_000_000_000)));

    let setups = [(Compression::None, Acks::Majority), (Compression::Lz4, Acks::One), (Compression::Zstd, Acks::None)];
    for (compression, acks) in setups {
        let options = ProducerOptions::default().compression(compression).acks(acks);
        let (producer, mut deliveries) = (client.producer("t", options).await.unwrap(), Vec::new());
        for message in &messages {
            deliveries.push(producer.send(message.clone()).await.unwrap());
        }
        let read = take(&mut consumer, messages.len()).await;
        for ((stored, message), delivery) in read.iter().zip(&messages).zip(deliveries) {
            assert!(stored.message == *message, "offset {} differs under {compression:?}", stored.offset);
            assert_eq!(delivery.await.unwrap().offset, (acks != Acks::None).then_some(stored.offset));
        }
    }
}

#[tokio::test]
async fn the_messages_of_a_key_stay_in_one_partition_and_in_order() {
    let cluster = Cluster::dev();
    let (client, producer) = start(cluster.broker(), partitions(5)).await;
    send_all(&producer, (0..5000).map(|number| numbered(number).with_key(format!("key-{}", number % 50)))).await;

    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    for stored in read_to_end(&client, ConsumerOptions::default()).await {
        by_key.entry(stored.message.key.clone()).or_default().push(stored);
    }
    assert_eq!(by_key.len(), 50);
    for messages in by_key.values() {
        assert!(messages.iter().all(|stored| stored.partition == messages[0].partition));
        assert!(messages.len() == 100 && numbers(messages).is_sorted());
    }
}

#[tokio::test]
async fn batches_that_wait_for_a_crowded_link_are_all_stored_in_order() {
    const PARTITIONS: u32 = 300;
    let cluster = Cluster::dev();
    let (_client, producer) = start(cluster.broker(), partitions(PARTITIONS)).await;
    let mut deliveries = Vec::new();
    for round in 0..10 {
        for partition in 0..PARTITIONS {
            deliveries.push((round, producer.send_to(partition, numbered(round)).await.unwrap()));
        }
        // A partition's first batch goes alone. Later rounds meet the unanswered batches of the round before.
        match round {
            0 => producer.flush().await.unwrap(),
            _ => tokio::task::yield_now().await,
        }
    }
    for (round, delivery) in deliveries {
        let stored = tokio::time::timeout(PATIENCE, delivery).await.unwrap().unwrap();
        assert_eq!(stored.offset, Some(Offset(round.into())));
    }
}

#[tokio::test]
async fn lone_keyless_messages_visit_every_partition_in_turn() {
    let cluster = Cluster::dev();
    let (_client, producer) = start(cluster.broker(), partitions(3)).await;
    let mut counts = [0; 3];
    for number in 0..6 {
        counts[producer.send(numbered(number)).await.unwrap().await.unwrap().partition as usize] += 1;
    }
    assert_eq!(counts, [2; 3]);
}

#[tokio::test]
async fn a_consumer_starts_at_an_offset_a_time_or_the_end() {
    let cluster = Cluster::dev();
    let (client, producer) = start(cluster.broker(), partitions(1)).await;
    let timed = |number: u32| {
        let mut message = numbered(number);
        message.timestamp = Some(Timestamp(i64::from(number) * 1000));
        message
    };
    send_all(&producer, (0..5).map(timed)).await;

    let from = |position| ConsumerOptions::default().from(position);
    assert_eq!(numbers(&read_to_end(&client, from(Position::Offset(Offset(3)))).await), [3, 4]);
    assert_eq!(numbers(&read_to_end(&client, from(Position::Time(Timestamp(1500)))).await), [2, 3, 4]);
    assert_eq!(numbers(&read_to_end(&client, from(Position::Time(Timestamp(9000)))).await), [0; 0]);
    assert_eq!(numbers(&read_to_end(&client, from(Position::Latest).resume([(0, Offset(4))])).await), [4]);
    let past_the_end = client.consumer("t", from(Position::Offset(Offset(6)))).await.unwrap_err();
    assert_eq!(past_the_end.offsets, Some(Offset(0)..Offset(5)));

    let mut from_now = client.consumer("t", from(Position::Latest)).await.unwrap();
    let mut up_to_now = client.consumer("t", ConsumerOptions::default().until_end(true)).await.unwrap();
    send_all(&producer, [timed(5)]).await;
    assert_eq!(numbers(&take(&mut from_now, 1).await), [5]);
    assert_eq!(numbers(&take(&mut up_to_now, 9).await), [0, 1, 2, 3, 4]);
}

#[tokio::test]
async fn a_topic_that_grows_past_long_polls_is_followed_by_producer_and_consumer() {
    let cluster = Cluster::dev();
    let (client, producer) = start(cluster.broker(), partitions(2)).await;
    let mut consumer = client.consumer("t", ConsumerOptions::default().prefetch_bytes(1)).await.unwrap();
    client.update_topic("t", partitions(200)).await.unwrap();
    for _ in 0..2 {
        for partition in 0..200 {
            producer.send_to(partition, numbered(partition)).await.unwrap();
        }
        let mut read = numbers(&take(&mut consumer, 200).await);
        read.sort_unstable();
        assert_eq!(read, Vec::from_iter(0..200));
    }
    assert_eq!(producer.send_to(200, numbered(0)).await.unwrap_err().code, ErrorCode::PartitionNotFound);
}

#[tokio::test]
async fn a_refused_message_fails_alone_and_the_producer_goes_on() {
    let cluster = Cluster::dev();
    let (client, producer) = start(cluster.broker(), SettingsChange { compact: Some(true), ..partitions(1) }).await;
    send_all(&producer, [numbered(0).with_key("a")]).await;
    let keyless = producer.send(numbered(1)).await.unwrap();
    assert_eq!(keyless.await.unwrap_err().code, ErrorCode::InvalidArgument);
    assert_eq!(producer.flush().await.unwrap_err().code, ErrorCode::InvalidArgument);
    send_all(&producer, [numbered(2).with_key("b")]).await;
    assert_eq!(numbers(&read_to_end(&client, ConsumerOptions::default()).await), [0, 2]);
}

#[tokio::test]
async fn a_topic_that_is_deleted_and_created_again_is_not_mistaken_for_the_old_one() {
    let cluster = Cluster::dev();
    let (client, producer) = start(cluster.broker(), partitions(1)).await;
    let mut consumer = client.consumer("t", ConsumerOptions::default()).await.unwrap();
    client.delete_topic("t").await.unwrap();
    client.create_topic("t", partitions(1)).await.unwrap();
    assert_eq!(producer.send(numbered(0)).await.unwrap().await.unwrap_err().code, ErrorCode::TopicNotFound);
    assert_eq!(consumer.next().await.unwrap_err().code, ErrorCode::TopicNotFound);
}

#[tokio::test]
async fn a_message_that_runs_out_of_time_says_whether_it_may_be_stored() {
    let cluster = Cluster::dev();
    let (client, _) = start(cluster.broker(), partitions(1)).await;
    let options = ProducerOptions::default().delivery_timeout(Duration::from_millis(500));
    let producer = client.producer("t", options).await.unwrap();
    cluster.broker().freeze();
    assert_eq!(producer.send(numbered(0)).await.unwrap().await.unwrap_err().code, ErrorCode::OutcomeUnknown);
    cluster.broker().kill();
    // Only a try on a fresh connection can fail for certain, and the first may still find the broken one.
    drop(producer.send(numbered(1)).await.unwrap().await);
    assert_eq!(producer.send(numbered(2)).await.unwrap().await.unwrap_err().code, ErrorCode::Unavailable);
}

/// The client is given only the owner, so it has to learn of the other broker by itself.
async fn nothing_is_lost_or_doubled_when_the_owner(fails: fn(&Node)) {
    let cluster = Cluster::start(1, 3, 2);
    cluster.create_topic("t", "{}");
    let owner = cluster.owner("t", 0);
    let client = Client::connect([&owner.address]).await.unwrap();
    let producer = client.producer("t", ProducerOptions::default()).await.unwrap();
    let mut consumer = client.consumer("t", ConsumerOptions::default()).await.unwrap();
    client.cluster().await.unwrap();

    let mut deliveries = Vec::new();
    for number in 0..20_000 {
        deliveries.push(producer.send(numbered(number)).await.unwrap());
        if number == 10_000 {
            (&mut deliveries[5000]).await.unwrap();
            fails(owner);
        }
    }
    assert_eq!(numbers(&take(&mut consumer, 20_000).await), Vec::from_iter(0..20_000));
    for (offset, delivery) in (0..).zip(deliveries) {
        assert_eq!(delivery.await.unwrap().offset, Some(Offset(offset)));
    }
    assert_eq!(client.topic("t").await.unwrap().partitions[0].end, Some(20_000));
}

#[tokio::test]
async fn nothing_is_lost_or_doubled_when_the_owner_is_killed() {
    nothing_is_lost_or_doubled_when_the_owner(Node::kill).await;
}

#[tokio::test]
async fn nothing_is_lost_or_doubled_when_the_owner_freezes() {
    nothing_is_lost_or_doubled_when_the_owner(Node::freeze).await;
}

#[tokio::test]
async fn a_backlog_is_read_without_gap_or_repeat_through_a_take_over() {
    for fails in [Node::kill, Node::freeze] {
        let cluster = Cluster::start(1, 3, 2);
        let (client, producer) = start(cluster.broker(), partitions(1)).await;
        for batch in 0..100 {
            send_all(&producer, (10 * batch..10 * (batch + 1)).map(numbered)).await;
        }
        let one_batch_at_a_time = ConsumerOptions::default().prefetch_bytes(1).until_end(true);
        let mut consumer = client.consumer("t", one_batch_at_a_time).await.unwrap();
        client.cluster().await.unwrap();

        let mut read = take(&mut consumer, 305).await;
        fails(cluster.owner("t", 0));
        read.extend(take(&mut consumer, usize::MAX).await);
        assert_eq!(numbers(&read), Vec::from_iter(0..1000));
    }
}

#[tokio::test]
async fn a_client_that_cannot_reach_the_owner_is_forwarded() {
    let mut cluster = Cluster::plan(1, 1, 0);
    let (address, nobody) = (cluster.sandbox.address(), cluster.sandbox.address());
    let flags = ["--metadata", &cluster.metadata[0].address, "--advertise-client", &nobody];
    cluster.brokers.push(Node::new(&cluster.sandbox, "broker", address, &flags));
    cluster.start_all();

    let (client, producer) = start(cluster.broker(), SettingsChange { replicas: Some(1), ..partitions(1) }).await;
    send_all(&producer, (0..3).map(numbered)).await;
    assert_eq!(client.topic("t").await.unwrap().partitions[0].owner, nobody);
    assert_eq!(numbers(&read_to_end(&client, ConsumerOptions::default()).await), [0, 1, 2]);
}
