//! The gRPC door, which translates calls for the services of the engine. The `.proto` files say what each call promises.

mod batches;
mod cluster;
mod groups;
mod intake;
mod messages;
mod mirrors;
mod peers;
mod pipeline;
mod subscriptions;
mod tokens;
mod topics;
mod transactions;

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use tidelog_broker_doors::Uploads;
use tidelog_broker_engine::Engine;
use tidelog_broker_engine::access::Caller;
use tidelog_broker_engine::services::Services;
use tidelog_node::server::Server;
use tidelog_proto::wire::DESCRIPTORS;
use tidelog_proto::wire::coordinator::v1::coordinators_server::CoordinatorsServer;
use tidelog_proto::wire::mirror::v1::mirrors_server::MirrorsServer;
use tidelog_proto::wire::owner::v1::owners_server::OwnersServer;
use tidelog_proto::wire::v1::cluster_server::ClusterServer;
use tidelog_proto::wire::v1::groups_server::GroupsServer;
use tidelog_proto::wire::v1::messages_server::MessagesServer;
use tidelog_proto::wire::v1::tokens_server::TokensServer;
use tidelog_proto::wire::v1::topics_server::TopicsServer;
use tidelog_proto::wire::v1::transactions_server::TransactionsServer;
use tidelog_proto::{Error, ErrorCode, FetchLimits, Result, duration_from_wire, limits};

use self::intake::Intake;

/// The limit of a request that carries no messages.
const ADMIN_REQUEST_BYTES: usize = 1 << 20;

/// The limit of what one broker asks of another's queues: a settlement's reason is repeated for each partition.
const QUESTIONS_BYTES: usize = 4 << 20;

type Answer<T> = Result<tonic::Response<T>, tonic::Status>;
type Answers<T> = Result<BoxStream<'static, Result<T, tonic::Status>>, tonic::Status>;

/// Implements every service.
#[derive(Clone)]
struct Grpc {
    engine: Arc<Engine>,
}

impl Grpc {
    /// The services, who calls, and with what.
    fn open<T>(&self, request: tonic::Request<T>) -> Result<(&Arc<Services>, Caller, T)> {
        Ok((self.engine.services()?, caller(&request), request.into_inner()))
    }
}

/// Whom the gate has let through.
fn caller<T>(request: &tonic::Request<T>) -> Caller {
    request.extensions().get().cloned().expect("every call passes the gate")
}

/// Adds every service to a broker's port.
pub fn add(server: Server, engine: &Arc<Engine>, uploads: &Uploads) -> Server {
    let grpc = || Grpc { engine: engine.clone() };
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    // The intake enforces the limits, with an error that names them.
    let messages = MessagesServer::new(grpc()).max_decoding_message_size(usize::MAX);
    let transactions = TransactionsServer::new(grpc()).max_decoding_message_size(usize::MAX);
    let owners = OwnersServer::new(grpc()).max_decoding_message_size(usize::MAX);
    server
        .public_grpc(Intake::new(TopicsServer::new(grpc()), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(MirrorsServer::new(grpc()), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(ClusterServer::new(grpc()), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(TokensServer::new(grpc()), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(GroupsServer::new(grpc()), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(subscriptions::service(grpc()), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(peers::queues_service(grpc()), uploads, QUESTIONS_BYTES))
        .public_grpc(Intake::new(messages, uploads, limits::REQUEST_BYTES))
        .public_grpc(Intake::new(transactions, uploads, limits::REQUEST_BYTES))
        .public_grpc(Intake::new(CoordinatorsServer::new(grpc()), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(owners, uploads, limits::FRAME_BYTES))
        .public_grpc(Intake::new(batches::service(grpc()), uploads, limits::FRAME_BYTES))
        .public_grpc(Intake::new(reflection().build_v1().expect("it is compiled in"), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(
            reflection().build_v1alpha().expect("it is compiled in"),
            uploads,
            ADMIN_REQUEST_BYTES,
        ))
}

/// A client's stream, as a service takes it.
fn incoming<T: 'static>(
    requests: impl futures::Stream<Item = Result<T, tonic::Status>> + Send + 'static,
) -> BoxStream<'static, Result<T>> {
    let unreadable = |status: tonic::Status| match status.code() {
        // A request that cannot be decoded would be no better when it is sent again.
        tonic::Code::Internal => Error::new(ErrorCode::Internal, status.message()),
        _ => Error::from_read(&status),
    };
    requests.map_err(unreadable).boxed()
}

/// The token for the page after one that ends with the name `last`.
fn next_page_token(last: Option<&String>, has_more: bool) -> String {
    last.filter(|_| has_more).cloned().unwrap_or_default()
}

/// Whether a request with these headers is a gRPC call.
pub fn is_call(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|content_type| content_type.as_bytes().starts_with(b"application/grpc"))
}

/// The limits in a fetch's fields, where zero stands for the one in `defaults`.
fn fetch_limits(
    defaults: FetchLimits,
    max_messages: u32,
    max_bytes: u32,
    wait: Option<prost_types::Duration>,
) -> Result<FetchLimits> {
    let or = |asked: u32, default| if asked == 0 { default } else { asked as usize };
    let limits = FetchLimits {
        max_messages: or(max_messages, defaults.max_messages),
        max_bytes: or(max_bytes, defaults.max_bytes),
        wait: wait.map_or(Ok(defaults.wait), |wait| duration_from_wire("wait", wait))?,
    };
    limits.checked()
}
