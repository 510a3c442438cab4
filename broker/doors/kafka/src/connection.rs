//! One client's connection. Its requests take effect in order, and are answered in order.
//!
//! One half reads and the other writes. Publishes overlap: each is stored by a task of its own, which runs to its end
//! whether or not the client reads, or is still there. Any other request is served alone, once all before it are
//! answered.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ProduceResponse;
use kafka_protocol::protocol::Encodable;
use tidelog_env::Task;
use tidelog_env::network::Connection;
use tidelog_node::server::Remote;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::sync::{mpsc, oneshot};

use super::frame::{self, Ending};
use super::memory::Share;
use super::produce::{self, Publisher};
use super::request::{Header, Request};
use super::{Door, configs, fetch, groups, login, metadata, offsets, topics};

/// Idempotent producers keep five publishes in flight for each partition, and librdkafka sends each by itself.
const UNANSWERED: usize = 256;

/// A connection serves one request and one answer at a time, and up to this size they are drawn from no pool.
const FREE_BYTES: usize = 16 << 10;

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
    door.caller = match Box::pin(login::log_in(&door.engine.authenticator, &mut stream, remote)).await {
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
        ending = answer_all(&door, output, &mut unanswered) => report(ending),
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
        let checked = header.check(rest)?;
        let _share = match header.is_produce() {
            true => door.pools.publishes.take(checked.cost_bytes()).await,
            false => door.pools.requests.take(checked.cost_bytes().saturating_sub(FREE_BYTES)).await,
        };
        let client_id = checked.client_id.clone();
        match checked.decode()? {
            Request::Produce(request) => {
                let storing = publisher.admit(door, request, frame_bytes).await;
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

async fn answer_all(
    door: &Door,
    mut output: impl AsyncWrite + Unpin,
    unanswered: &mut mpsc::Receiver<Admitted>,
) -> Result<(), Ending> {
    while let Some(Admitted { header, work, _share: share }) = unanswered.recv().await {
        let (answer, _served) = match work {
            Work::Storing(storing) => match storing.await.map_err(|_| Ending::Left)?? {
                Some(response) => (Answer::new(door, header, &response)?, None),
                None => continue,
            },
            Work::Waiting { request, client_id, mut served } => {
                let answer = tokio::select! {
                    biased;
                    // Boxed, so that a connection is only as large as the request that it is serving.
                    answer = Box::pin(serve(door, header, &client_id, *request)) => answer?,
                    () = served.closed(), if header.is_fetch() => return Ok(()),
                };
                (answer, Some(served))
            }
        };
        drop(share);
        door.caller.count_bytes(answer.frame.len());
        frame::write(&mut output, &answer.frame, &answer.share).await?;
    }
    Ok(())
}

async fn serve(door: &Door, header: Header, client_id: &[u8], request: Request) -> Result<Answer, Ending> {
    macro_rules! answer {
        ($response:expr) => {
            Answer::new(door, header, &$response)
        };
    }
    match request {
        Request::ApiVersions => {
            let (response, version) = header.api_versions();
            Answer::new(door, header.in_version(version), &response)
        }
        Request::SaslHandshake(_) => answer!(login::handshake(Some(ResponseError::IllegalSaslState))),
        Request::SaslAuthenticate(_) => answer!(login::refusal(ResponseError::IllegalSaslState, "no login is due")),
        Request::Metadata(request) => answer!(metadata::describe(door, request, header.version).await),
        Request::Produce(_) => unreachable!("a publish is admitted as it is read"),
        Request::InitProducerId(request) => answer!(produce::init_producer(door, &request)),
        Request::Fetch(request) => {
            let (response, share) = fetch::fetch(door, request).await;
            Ok(Answer { frame: frame::encode(header.correlation_id, &response, header.version)?, share })
        }
        Request::ListOffsets(request) => answer!(offsets::list(door, request).await),
        Request::DeleteRecords(request) => answer!(offsets::delete_before(door, request).await),
        Request::CreateTopics(request) => answer!(topics::create(door, request).await),
        Request::DeleteTopics(request) => answer!(topics::delete(door, request).await),
        Request::CreatePartitions(request) => answer!(topics::grow(door, request).await),
        Request::DescribeConfigs(request) => answer!(configs::describe(door, request).await),
        Request::AlterConfigs(request) => answer!(configs::replace(door, request).await),
        Request::IncrementalAlterConfigs(request) => answer!(configs::alter(door, request).await),
        Request::FindCoordinator(request) => answer!(metadata::find_coordinator(door, &request)),
        Request::JoinGroup(request) => {
            answer!(groups::membership::join(door, request, header.version, client_id).await)
        }
        Request::SyncGroup(request) => answer!(groups::membership::sync(door, request).await),
        Request::Heartbeat(request) => answer!(groups::membership::heartbeat(door, request).await),
        Request::LeaveGroup(request) => answer!(groups::membership::leave(door, request, header.version).await),
        Request::OffsetCommit(request) => answer!(groups::offsets::commit(door, request).await),
        Request::OffsetFetch(request) => answer!(groups::offsets::fetch(door, request, header.version).await),
        Request::OffsetDelete(request) => answer!(groups::offsets::delete(door, request).await),
        Request::ListGroups(_request) => answer!(groups::admin::list(door).await),
        Request::DescribeGroups(request) => answer!(groups::admin::describe(door, request).await),
        Request::DeleteGroups(request) => answer!(groups::admin::delete(door, request).await),
    }
}

/// A frame, and the memory that it takes.
struct Answer {
    frame: Bytes,
    share: Share,
}

impl Answer {
    /// It cannot wait for memory, since it has been made already.
    fn new(door: &Door, header: Header, response: &impl Encodable) -> Result<Self, Ending> {
        let frame = frame::encode(header.correlation_id, response, header.version)?;
        let share = door.pools.answers.try_take(frame.len().saturating_sub(FREE_BYTES));
        Ok(Self { frame, share: share.ok_or_else(|| "too many large answers are on their way".to_owned())? })
    }
}
