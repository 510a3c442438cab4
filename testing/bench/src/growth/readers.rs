//! What a broker holds for many readers of large messages, at each door. Each reader has a connection of its own.

use std::pin::pin;
use std::time::Duration;

use anyhow::ensure;
use futures::future::try_join_all;
use tidelog_client::{Message, ProducerOptions};
use tidelog_env::{Env, rpc};
use tidelog_harness::Node;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::messages_client::MessagesClient;
use tidelog_proto::{ErrorCode, limits};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, sink};
use tokio::time::{sleep, timeout};

use super::Figures;
use super::cases::start;
use crate::noise::Noise;
use crate::report::mebibytes;
use crate::rig::TOPIC;

const BODY_BYTES: usize = limits::MESSAGE_BYTES - 1_024;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
enum Door {
    Grpc,
    Rest,
    Kafka,
}

/// So many `stall`, and three quarters as many read.
pub(super) async fn readers(stall: u32, duration: Duration) -> anyhow::Result<Figures> {
    let (cluster, client) = start(1, 1).await?;
    let (producer, mut noise) = (client.producer(TOPIC, ProducerOptions::default()).await?, Noise::new(BODY_BYTES));
    for _ in 0..4 {
        producer.send(Message::new(noise.next_body())).await?.await?;
    }
    let (broker, mut figures) = (cluster.broker(), Figures::new());
    let doors = [
        (Door::Grpc, "gRPC: the broker's peak while 3 in 4 read 8 MiB, MiB"),
        (Door::Rest, "REST: the same"),
        (Door::Kafka, "Kafka: the same"),
    ];
    for (door, name) in doors {
        broker.kill();
        broker.restart();
        cluster.wait_healthy();
        try_join_all((0..(3 * stall).div_ceil(4)).map(async |_| {
            while !read(door, broker, false).await? {}
            anyhow::Ok(())
        }))
        .await?;
        figures.push((name, mebibytes(broker.process().peak_memory_bytes())));
        broker.kill();
        broker.restart();
        cluster.wait_healthy();
        let idle_bytes = broker.process().peak_memory_bytes();
        let mut stalling = pin!(try_join_all((0..stall).map(|_| read(door, broker, true))));
        // On a busy machine, the first read may take longer than a short run.
        for _ in 0..PATIENCE.div_duration_f64(duration).ceil() as u32 {
            let ended = timeout(duration, &mut stalling).await.ok().transpose()?;
            if ended.is_some() || broker.process().peak_memory_bytes() >= idle_bytes + BODY_BYTES as u64 {
                break;
            }
        }
        let peak_bytes = broker.process().peak_memory_bytes();
        ensure!(peak_bytes >= idle_bytes + BODY_BYTES as u64, "the broker has read nothing for those who stall");
        figures.push(("  while all ask and then stall, MiB", mebibytes(peak_bytes)));
    }
    Ok(figures)
}

/// Tells whether the first message came, or else the broker said to try again. One that `stalls` takes nothing.
async fn read(door: Door, broker: &Node, stalls: bool) -> anyhow::Result<bool> {
    let (address, request) = match door {
        Door::Grpc => return read_grpc(broker, stalls).await,
        Door::Rest => {
            let path = format!("/v1/topics/{TOPIC}/partitions/0/messages?max=1");
            (&broker.address, format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").into())
        }
        Door::Kafka => (&broker.kafka, kafka_fetch()),
    };
    let mut connection = Env::real().network.connect(address).await?;
    connection.write_all(&request).await?;
    sleep(if stalls { Duration::MAX } else { Duration::ZERO }).await;
    let size_bytes = if let Door::Kafka = door { connection.read_u32().await?.into() } else { u64::MAX };
    Ok(copy(&mut connection.take(size_bytes), &mut sink()).await? >= BODY_BYTES as u64)
}

async fn read_grpc(broker: &Node, stalls: bool) -> anyhow::Result<bool> {
    let mut stub = MessagesClient::new(rpc::channel(&Env::real(), &broker.address)?)
        .max_decoding_message_size(limits::FRAME_BYTES);
    let fetch = v1::FetchRequest { topic: TOPIC.into(), max_messages: 1, ..Default::default() };
    if stalls {
        let _unread = stub.fetch_stream(v1::FetchStreamRequest { fetch: Some(fetch) }).await?;
        return std::future::pending().await;
    }
    match stub.fetch(fetch).await {
        Ok(answer) => Ok(answer.into_inner().messages.len() == 1),
        Err(status) => {
            ensure!(tidelog_proto::Error::from_read(&status).code == ErrorCode::Overloaded, "{status}");
            Ok(false)
        }
    }
}

/// Version 4 of Kafka's Fetch, for a mebibyte from the first offset.
fn kafka_fetch() -> Vec<u8> {
    let (short, int, mebibyte) = (i16::to_be_bytes, i32::to_be_bytes, 1 << 20);
    let header = [&short(1)[..], &short(4), &int(1), &short(0)].concat();
    let limits = [&int(-1)[..], &int(10_000), &int(1), &int(mebibyte), &[0]].concat();
    let topic = [&int(1)[..], &short(TOPIC.len() as i16), TOPIC.as_bytes()].concat();
    let partition = [&int(1)[..], &int(0), &0i64.to_be_bytes(), &int(mebibyte)].concat();
    let request = [header, limits, topic, partition].concat();
    [int(request.len() as i32).into(), request].concat()
}
