//! One client's connection. Its requests take effect in order, and are answered in order.
//!
//! One half reads and the other writes. Publishes overlap: each is stored by a task of its own, which runs to its end
//! whether or not the client reads, or is still there. Any other request is served alone, once all before it are
//! answered.

use std::net::IpAddr;

use bytes::{Buf, Bytes};
use kafka_protocol::messages::ProduceResponse;
use tidelog_env::Task;
use tidelog_env::network::Connection;
use tidelog_node::server::Remote;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::sync::{mpsc, oneshot};

use super::answer::{self, Answer, FREE_BYTES};
use super::frame::{self, Ending};
use super::memory::Share;
use super::produce::Publisher;
use super::request::{Decoded, Header, Request};
use super::{Client, Door, login};

/// Idempotent producers keep five publishes in flight for each partition, and librdkafka sends each by itself.
const UNANSWERED: usize = 256;

const READ_BUFFER_BYTES: usize = 4 << 10;

/// A request that has been read.
struct Admitted {
    header: Header,
    work: Work,
    _share: Share,
}

enum Work {
    /// It gives no answer under `acks=0`.
    Storing(Task<Result<Option<ProduceResponse>, Ending>>),
    /// The next request is read once `served` is dropped. It closes if the client leaves.
    Waiting { request: Box<Request>, client_id: Bytes, served: oneshot::Sender<()> },
}

pub(super) async fn converse(mut door: Door, mut stream: Box<dyn Connection>, remote: Remote) {
    let admission = door.admission.clone();
    let report = |ending| {
        if let Err(Ending::Cut(why)) = ending {
            admission.count_cut("kafka");
            tracing::info!(why, from = %remote.address, "closing a Kafka connection");
        }
    };
    door.caller = match Box::pin(login::log_in(&door, &mut stream, &remote)).await {
        Ok(caller) => caller,
        Err(ending) => return report(Err(ending)),
    };
    let (input, output) = tokio::io::split(stream);
    let (admitted, mut unanswered) = mpsc::channel(UNANSWERED);
    // What was read before a bad frame, a revocation or the end of the client's side is still answered, except a fetch
    // that would have to wait.
    let reading = async {
        report(door.caller.until_revoked(read_all(&door, input, admitted)).await.unwrap_or_else(|it| Err(it.into())));
        std::future::pending().await
    };
    tokio::select! {
        () = reading => {}
        ending = answer_all(&door, remote.address, output, &mut unanswered) => report(ending),
    }
    while let Some(Admitted { work: Work::Storing(storing), .. }) = unanswered.recv().await {
        drop(storing.await);
    }
}

async fn read_all(door: &Door, input: impl AsyncRead + Unpin, admitted: mpsc::Sender<Admitted>) -> Result<(), Ending> {
    let (mut input, mut publisher) = (BufReader::with_capacity(READ_BUFFER_BYTES, input), Publisher::default());
    while let Ok(place) = admitted.reserve().await {
        let (header, frame_bytes) = frame::read_header(&mut input, door.admission.limits().idle_timeout).await?;
        door.caller.pace_request(true).await?;
        if header.is_produce() || header.is_fetch() {
            door.caller.pace_bytes(frame_bytes, true).await?;
        }
        let (rest, room) = frame::read_rest(&mut input, frame_bytes, &door.uploads).await?;
        let (Decoded { request, client_id, .. }, _share) = decode(door, header, rest).await?;
        match request {
            Request::Produce(request) => {
                let storing = publisher.admit(door, (request, header.version), frame_bytes).await;
                place.send(Admitted { header, work: Work::Storing(tidelog_env::spawn(storing)), _share });
            }
            request => {
                drop(room);
                let (served, mut serving) = oneshot::channel();
                let work = Work::Waiting { request: Box::new(request), client_id, served };
                place.send(Admitted { header, work, _share });
                tokio::select! {
                    _ = &mut serving => {}
                    next = input.fill_buf() => match next?.is_empty() {
                        true => return Ok(()),
                        false => drop(serving.await),
                    },
                }
            }
        }
    }
    Ok(())
}

/// What a request costs shows only once it is decoded. One that has to wait for memory does that as its frame.
async fn decode(door: &Door, header: Header, rest: Bytes) -> Result<(Decoded, Share), Ending> {
    let decoded = header.decode(rest.clone())?;
    let (pool, cost_bytes) = match header.is_produce() {
        true => (&door.pools.publishes, decoded.cost_bytes),
        false => (&door.pools.requests, decoded.cost_bytes.saturating_sub(FREE_BYTES)),
    };
    if let Some(share) = pool.try_take(cost_bytes) {
        return Ok((decoded, share));
    }
    drop(decoded);
    let share = pool.take(cost_bytes).await;
    Ok((header.decode(rest)?, share))
}

async fn answer_all(
    door: &Door,
    address: IpAddr,
    mut output: impl AsyncWrite + Unpin,
    unanswered: &mut mpsc::Receiver<Admitted>,
) -> Result<(), Ending> {
    let mut sessions = answer::Sessions::default();
    while let Some(Admitted { header, work, _share: share }) = unanswered.recv().await {
        let (answer, _served) = match work {
            Work::Storing(storing) => match storing.await.map_err(|_| Ending::Left)?? {
                Some(response) => (Answer::new(door, header, &response)?, None),
                None => continue,
            },
            Work::Waiting { request, client_id, mut served } => {
                let client = Client { id: client_id, address };
                let answer = tokio::select! {
                    biased;
                    // Boxed, so that a connection is only as large as the request that it is serving.
                    answer = Box::pin(answer::serve(door, header, &client, &mut sessions, *request)) => answer?,
                    () = served.closed(), if header.is_fetch() => return Ok(()),
                };
                (answer, Some(served))
            }
        };
        drop(share);
        door.caller.count_bytes(answer.frame.remaining());
        frame::write(&mut output, answer.frame, &answer.share).await?;
    }
    Ok(())
}
