//! The gRPC service: checks each request, and translates it for the store.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tidelog_node::lifecycle::Lifecycle;
use tidelog_proto::bulk::{self, Incoming, Senders};
use tidelog_proto::entry::Entry;
use tidelog_proto::wire::bookie::v1::bookie_server::{Bookie, BookieServer};
use tidelog_proto::wire::bookie::v1::{self as wire, AppendResult, Target, read_request};
use tidelog_proto::{EntryId, Epoch, Offset, PartitionId, SegmentId, Timestamp, limits};
use tokio::sync::{SetOnce, mpsc};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use crate::store::{Fence, Fenced, Query, ReadError, Source, Start, Store, Unanswered};

/// Requests of one stream that wait for their answers. The store bounds their bytes.
const REQUESTS_IN_FLIGHT: usize = 4096;

/// With a metadata leader within reach, a bookie resumes well within this time.
const RESUME_PATIENCE: Duration = Duration::from_secs(1);

/// An open store, and the name that requests for it must carry.
pub(super) struct Serving {
    pub store: Store,
    pub target: Target,
    /// Set once the store has been compared with the catalog. Until then it serves only reads.
    pub resumed: SetOnce<()>,
}

#[derive(Clone)]
pub(super) struct Service {
    serving: Arc<OnceLock<Serving>>,
    lifecycle: Lifecycle,
}

impl Service {
    pub(super) fn new(serving: Arc<OnceLock<Serving>>, lifecycle: Lifecycle) -> Self {
        Self { serving, lifecycle }
    }

    pub(super) fn into_server(self) -> bulk::Server<BookieServer<Self>, Self> {
        let generated = BookieServer::new(self.clone()).max_decoding_message_size(limits::FRAME_BYTES);
        bulk::Server::new(generated, self, Senders::Nodes)
            .streaming(wire::APPEND, Self::append)
            .unary(wire::READ, Self::read)
    }

    fn store(&self, meant: Option<Target>) -> Result<&Store, Status> {
        Ok(&self.serving(meant)?.store)
    }

    /// For appends and fences, whose answers count on the store having forgotten nothing.
    async fn resumed_store(&self, meant: Option<Target>) -> Result<&Store, Status> {
        let Serving { store, resumed, .. } = self.serving(meant)?;
        if !resumed.initialized() && timeout(RESUME_PATIENCE, resumed.wait()).await.is_err() {
            return Err(Status::unavailable("it has restarted, and waits for a metadata leader"));
        }
        Ok(store)
    }

    fn serving(&self, meant: Option<Target>) -> Result<&Serving, Status> {
        let serving @ Serving { target, .. } =
            self.serving.get().ok_or_else(|| Status::unavailable("it is starting"))?;
        match required("target", meant)? {
            meant if meant == *target => Ok(serving),
            meant => Err(Status::failed_precondition(format!(
                "this is bookie {:016x} of cluster {:016x}, not bookie {:016x} of cluster {:016x}",
                target.bookie, target.cluster, meant.bookie, meant.cluster
            ))),
        }
    }

    async fn append(
        self,
        request: Request<Incoming<wire::AppendRequest>>,
    ) -> Result<BoxStream<'static, Result<wire::AppendResponse, Status>>, Status> {
        let mut requests = request.into_inner();
        let (answers, queue) = mpsc::channel(REQUESTS_IN_FLIGHT);
        // A task of its own, so that a caller who takes no answers cannot keep its place in the store's queue.
        let reading = tidelog_env::spawn(async move {
            let mut requests = std::pin::pin!((&mut requests).take_until(self.lifecycle.stopping()));
            while let Some(request) = requests.next().await {
                let answer = async { self.admit(request?).await }.await;
                let is_last = answer.is_err();
                if answers.send(answer).await.is_err() || is_last {
                    return;
                }
            }
        });
        let responses = futures::stream::unfold((queue, reading), async |(mut queue, reading)| {
            let answer = queue.recv().await?;
            Some((async { answer?.await }.await, (queue, reading)))
        });
        Ok(responses.boxed())
    }

    async fn read(self, request: Request<wire::ReadRequest>) -> Result<wire::ReadResponse, Status> {
        let request = request.into_inner();
        let entries = self.store(request.target)?.read(query_from_wire(request, false)?).await?;
        Ok(wire::ReadResponse { entries: entries.into_iter().map(Into::into).collect() })
    }

    /// Verifies a request's entries and queues the sound ones. The returned future is its answer.
    async fn admit(
        &self,
        request: wire::AppendRequest,
    ) -> Result<impl Future<Output = Result<wire::AppendResponse, Status>> + use<>, Status> {
        let store = self.resumed_store(request.target).await?;
        let mut results = vec![i32::from(AppendResult::Damaged); request.appends.len()];
        let verify = |(place, append): (usize, wire::Append)| {
            let owner = if append.has_dead_letters { Source::DeadLetters } else { Source::Owner };
            let source = append.epoch.map(Epoch).map_or(Source::Copy, owner);
            Some((place, (Entry::try_from(append.entry?).ok()?, source)))
        };
        let (places, entries): (Vec<_>, Vec<_>) = request.appends.into_iter().enumerate().filter_map(verify).unzip();
        Ok(store.append(entries).await.map(move |stored| {
            places.into_iter().zip(stored?).for_each(|(place, result)| results[place] = result.into());
            Ok(wire::AppendResponse { results })
        }))
    }
}

#[tonic::async_trait]
impl Bookie for Service {
    async fn fence(&self, request: Request<wire::FenceRequest>) -> Result<Response<wire::FenceResponse>, Status> {
        let request = request.into_inner();
        let store = self.resumed_store(request.target).await?;
        let fences = request.fences.into_iter().map(fence_from_wire).collect::<Result<_, _>>()?;
        let results = store.fence(fences).await?.into_iter().map(|Fenced { epoch, holdings }| wire::FenceResult {
            epoch: epoch.0,
            holdings: holdings.into_iter().map(|entries| wire::Holding { entries }).collect(),
        });
        Ok(Response::new(wire::FenceResponse { results: results.collect() }))
    }

    async fn read_headers(
        &self,
        request: Request<wire::ReadHeadersRequest>,
    ) -> Result<Response<wire::ReadHeadersResponse>, Status> {
        let (mut store, mut queries) = (None, Vec::new());
        for read in request.into_inner().reads {
            store = Some(self.store(read.target)?);
            queries.push(query_from_wire(read, true)?);
        }
        let results = required("reads", store)?.read_headers(queries).await.into_iter().map(|read| {
            match read.map_err(Status::from) {
                Ok(entries) => wire::ReadHeadersResult {
                    entries: entries.into_iter().map(Into::into).collect(),
                    ..Default::default()
                },
                Err(status) => wire::ReadHeadersResult {
                    entries: Vec::new(),
                    status_code: status.code().into(),
                    status_message: status.message().to_owned(),
                },
            }
        });
        Ok(Response::new(wire::ReadHeadersResponse { results: results.collect() }))
    }
}

impl From<ReadError> for Status {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Damaged(_) => Self::data_loss(error.to_string()),
            ReadError::NotReindexed(_) => Self::unavailable(error.to_string()),
        }
    }
}

impl From<Unanswered> for Status {
    fn from(error: Unanswered) -> Self {
        Self::unavailable(error.to_string())
    }
}

fn required<T>(field: &str, value: Option<T>) -> Result<T, Status> {
    value.ok_or_else(|| Status::invalid_argument(format!("`{field}` is missing")))
}

fn segment_from_wire(segment: wire::Segment) -> Result<SegmentId, Status> {
    SegmentId::try_from(segment).map_err(|error| Status::invalid_argument(error.message))
}

fn fence_from_wire(fence: wire::Fence) -> Result<Fence, Status> {
    let segments = fence.segments.into_iter().map(segment_from_wire).collect::<Result<_, _>>()?;
    Ok(Fence { partition: PartitionId(fence.partition), epoch: Epoch(fence.epoch), segments })
}

fn query_from_wire(read: wire::ReadRequest, headers_only: bool) -> Result<Query, Status> {
    Ok(Query {
        segment: segment_from_wire(required("segment", read.segment)?)?,
        start: match required("from", read.from)? {
            read_request::From::Entry(entry) => Start::Entry(EntryId(entry)),
            read_request::From::Offset(offset) => Start::Offset(Offset(offset)),
            read_request::From::Timestamp(time) => Start::Timestamp(Timestamp(time)),
        },
        end: EntryId(read.end_entry),
        max_bytes: read.max_bytes as usize,
        max_messages: if read.max_messages == 0 { u64::MAX } else { read.max_messages.into() },
        headers_only,
    })
}
