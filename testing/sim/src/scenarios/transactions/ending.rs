//! The end of a transaction, with requests that come late and answers that are lost.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tidelog_checker::Log;
use tidelog_client::{Message, SettingsChange};
use tidelog_proto::wire::v1;
use tidelog_proto::{ErrorCode, duration_to_wire};

use super::{FIRST, NAME, TIMEOUT, expect_in_the_end, kafka_transactor, transactor};
use crate::cluster::{CLIENTS, Cluster, TOPIC, until};
use crate::door::Door;
use crate::kafka::{Failure, KafkaReader, Protocol};
use crate::links::Cut;
use crate::node::Role;
use crate::scenarios::SECOND;

async fn expect_ends(cluster: &Cluster, expected: &[u64]) -> Result<()> {
    let ends = Vec::from_iter(cluster.client.topic(TOPIC).await?.partitions.iter().map(|it| it.end()));
    ensure!(ends == expected, "the partitions end at {ends:?}");
    Ok(())
}

/// KAFKA-17754.
pub(crate) async fn late_end_of_a_transaction_does_not_end_the_next(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let mut producer = kafka_transactor(cluster, Protocol::Second).await?;
    for (is_commit, first, next) in [(true, "a", "aborted"), (false, "aborted", "b")] {
        producer.produce(FIRST, None, first.into()).await?;
        let mut late = producer.twin();
        producer.end(is_commit).await?;
        producer.produce(FIRST, None, next.into()).await?;
        late.end(is_commit).await?;
        producer.end(!is_commit).await?;
    }

    let door = Door::of(&cluster.env, &cluster.all(Role::Broker)[0]);
    let step = async |transaction: &Option<v1::Transaction>, body: &'static str| {
        let publish = vec![v1::Publication { topic: TOPIC.to_owned(), messages: vec![Message::new(body).into()] }];
        let actions = Some(v1::Actions { publish, ..Default::default() });
        door.call::<v1::StepResponse>(
            "Transactions/Step",
            v1::StepRequest { transaction: transaction.clone(), actions },
        )
        .await
    };
    let begin = v1::BeginRequest { name: NAME.to_owned(), timeout: Some(duration_to_wire(TIMEOUT)) };
    let first = door.call::<v1::BeginResponse>("Transactions/Begin", begin).await?.transaction;
    let commit = async || {
        let request = v1::CommitTransactionRequest { transaction: first.clone() };
        door.call::<v1::CommitTransactionResponse>("Transactions/CommitTransaction", request).await
    };
    step(&first, "c").await?;
    let next = commit().await?.next;
    step(&next, "aborted").await?;
    ensure!(commit().await?.next == next);
    ensure!(step(&first, "late").await.is_err_and(|error| error.code == ErrorCode::TransactionEnded));
    let abort = v1::AbortTransactionRequest { transaction: next };
    door.call::<v1::AbortTransactionResponse>("Transactions/AbortTransaction", abort).await?;
    expect_in_the_end(cluster, &["a", "b", "c"]).await
}

pub(crate) async fn produce_after_the_abort_is_refused_and_holds_nobody_up(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    for protocol in [Protocol::First, Protocol::Second] {
        let mut producer = kafka_transactor(cluster, protocol).await?;
        producer.produce(FIRST, None, "aborted".into()).await?;
        let mut late = producer.twin();
        producer.end(false).await?;
        expect_in_the_end(cluster, &[]).await?;
        let answer = late.produce(FIRST, None, "late".into()).await;
        ensure!(matches!(answer, Err(Failure::Refused(_))), "{protocol:?}: {answer:?}");
    }
    cluster.insist("plain", 0).await?;
    expect_in_the_end(cluster, &["plain"]).await
}

pub(crate) async fn commit_outlasts_its_lost_answer_and_its_coordinator(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange { partitions: Some(3), ..SettingsChange::default() }).await?;
    let logs = [0, 1, 2].map(|partition| Log { partition, ..FIRST });
    let mut producer = kafka_transactor(cluster, Protocol::Second).await?;
    for log in logs {
        producer.produce(log, None, "paid".into()).await?;
    }
    let address = producer.coordinator().await?;
    let coordinator = cluster.all(Role::Broker).into_iter().find(|it| it.kafka_address() == address);
    let (coordinator, mut retry) = (coordinator.context("a broker coordinates")?, producer.twin());

    // It reaches the clients and the other brokers no more, so it decides and stores only its own marker.
    let others = crate::faults::hosts(&cluster.all(Role::Broker));
    let apart = cluster.cut(&coordinator.host, others, Cut::Hold);
    let mute = cluster.cut(&coordinator.host, [CLIENTS.to_owned()], Cut::DropOneWay);
    ensure!(tokio::time::timeout(SECOND, producer.end(true)).await.is_err(), "the answer has come");
    let _dead = cluster.kill(&coordinator);
    apart.and(mute).lasting(SECOND / 10).await;

    // An abort could succeed only if the commit had not been decided.
    ensure!(matches!(retry.twin().end(false).await, Err(Failure::Refused(_))));
    retry.end(true).await?;
    expect_in_the_end(cluster, &["paid"; 3]).await?;
    for log in logs {
        let mut reader = KafkaReader::new(cluster);
        let is_whole = async || {
            let page = reader.fetch(log, 0, SECOND).await;
            page.is_ok_and(|page| page.is_some_and(|it| (it.messages.len(), it.markers, it.next) == (1, 1, 2)))
        };
        until("a partition has its message and one marker", is_whole).await?;
    }
    expect_ends(cluster, &[2; 3]).await
}

pub(crate) async fn topic_that_is_created_again_has_nothing_of_an_open_transaction(cluster: &Cluster) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    cluster.client.create_topic("other", SettingsChange::default()).await?;
    let mut transactor = transactor(cluster).await?;
    for is_commit in [true, false] {
        let mut transaction = transactor.begin().await?;
        transaction.publish(TOPIC, [Message::new("old")]).await?;
        transaction.publish("other", [Message::new(is_commit.to_string())]).await?;
        cluster.client.delete_topic(TOPIC).await?;
        cluster.create_topic(SettingsChange::default()).await?;
        if is_commit {
            transaction.commit().await?
        } else {
            transaction.abort().await?
        }
        expect_in_the_end(cluster, &[]).await?;
        expect_ends(cluster, &[0]).await?;
    }
    ensure!(cluster.read_all("other").await?.iter().map(|it| it.body.as_deref()).eq([Some(&b"true"[..])]));
    Ok(())
}

pub(crate) async fn producer_whose_epoch_runs_out_goes_on_under_a_new_id(cluster: &Cluster) -> Result<()> {
    const LAST_EPOCH: i16 = i16::MAX - 1;
    const RIVALS: i16 = 381;

    cluster.create_topic(SettingsChange { replicas: Some(1), ..SettingsChange::default() }).await?;
    let mut oldest = kafka_transactor(cluster, Protocol::Second).await?;
    // Each start takes an epoch, and this leaves two.
    let rival = async |number| {
        let mut rival = oldest.twin();
        for _ in (number..LAST_EPOCH - 2).step_by(RIVALS as usize) {
            rival.init(TIMEOUT).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..RIVALS).map(rival)).await?;

    let mut producer = kafka_transactor(cluster, Protocol::Second).await?;
    ensure!(producer.holder == (oldest.holder.0, LAST_EPOCH - 1), "{:?}", producer.holder);
    producer.produce(FIRST, None, "a".into()).await?;
    producer.end(true).await?;
    producer.produce(FIRST, None, "b".into()).await?;
    let mut old = producer.twin();
    producer.end(true).await?;
    ensure!(producer.holder.0 != old.holder.0 && producer.holder.1 == 0, "{:?}", producer.holder);

    let mut repeat = old.twin();
    repeat.end(true).await?;
    ensure!(repeat.holder == producer.holder, "a repeated commit does not tell the new id");
    producer.produce(FIRST, None, "c".into()).await?;
    for fenced in [&mut old, &mut oldest] {
        ensure!(fenced.produce(FIRST, None, "late".into()).await.is_err_and(Failure::is_fencing));
        ensure!(matches!(fenced.end(false).await, Err(Failure::Refused(_))));
    }
    producer.end(true).await?;
    expect_in_the_end(cluster, &["a", "b", "c"]).await
}
