//! The gRPC door. The `.proto` files say what each call promises.

mod batches;
mod cluster;
mod groups;
mod intake;
mod messages;
mod owners;
mod pipeline;
mod rules;
mod subscriptions;
mod tokens;
mod topics;
mod work;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use tidelog_env::server::Server;
use tidelog_proto::wire::batch::v1::batches_server::BatchesServer;
use tidelog_proto::wire::owner::v1::owners_server::OwnersServer;
use tidelog_proto::wire::queue::v1::queues_server::QueuesServer;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::cluster_server::ClusterServer;
use tidelog_proto::wire::v1::groups_server::GroupsServer;
use tidelog_proto::wire::v1::messages_server::MessagesServer;
use tidelog_proto::wire::v1::subscriptions_server::SubscriptionsServer;
use tidelog_proto::wire::v1::tokens_server::TokensServer;
use tidelog_proto::wire::v1::topics_server::TopicsServer;
use tidelog_proto::{FetchLimits, Result, duration_from_wire, limits};

use self::intake::Intake;
use super::uploads::Uploads;
use crate::access::Caller;
use crate::core::Core;

/// The limit of a request that carries no messages.
const ADMIN_REQUEST_BYTES: usize = 1 << 20;

/// The limit of what one broker asks of another's queues: a settlement's reason is repeated for each partition.
const QUESTIONS_BYTES: usize = 4 << 20;

type Answer<T> = Result<tonic::Response<T>, tonic::Status>;

/// Implements every service.
#[derive(Clone)]
struct Grpc {
    core: Core,
}

pub(super) fn add(server: Server, core: &Core, uploads: &Uploads) -> Server {
    let grpc = || Grpc { core: core.clone() };
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    // The intake enforces the limits, with an error that names them.
    let messages = MessagesServer::new(grpc()).max_decoding_message_size(usize::MAX);
    let batches = BatchesServer::new(grpc()).max_decoding_message_size(usize::MAX);
    let owners = OwnersServer::new(grpc()).max_decoding_message_size(usize::MAX);
    server
        .public_grpc(Intake::new(TopicsServer::new(grpc()), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(ClusterServer::new(grpc()), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(TokensServer::new(grpc()), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(GroupsServer::new(grpc()), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(SubscriptionsServer::new(grpc()), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(QueuesServer::new(grpc()), uploads, QUESTIONS_BYTES))
        .public_grpc(Intake::new(messages, uploads, limits::REQUEST_BYTES))
        .public_grpc(Intake::new(owners, uploads, limits::FRAME_BYTES))
        .public_grpc(Intake::new(batches, uploads, limits::FRAME_BYTES))
        .public_grpc(Intake::new(reflection().build_v1().expect("it is compiled in"), uploads, ADMIN_REQUEST_BYTES))
        .public_grpc(Intake::new(
            reflection().build_v1alpha().expect("it is compiled in"),
            uploads,
            ADMIN_REQUEST_BYTES,
        ))
}

/// A stream that gives out messages, up to the moment at which its caller's token is revoked.
fn until_revoked<T: Send + 'static>(
    caller: Caller,
    answers: impl Stream<Item = Result<T, tonic::Status>> + Send + 'static,
) -> BoxStream<'static, Result<T, tonic::Status>> {
    if caller.token().is_none() {
        return answers.boxed();
    }
    let guarded = futures::stream::try_unfold((caller, answers.boxed()), async |(caller, mut answers)| {
        Ok(caller.until_revoked(answers.next()).await?.transpose()?.map(|answer| (answer, (caller, answers))))
    });
    guarded.boxed()
}

/// Whether a request with these headers is a gRPC call.
pub(super) fn is_call(headers: &HeaderMap) -> bool {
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
