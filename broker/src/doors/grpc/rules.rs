//! What each gRPC request needs of its caller.

use tidelog_proto::Result;
use tidelog_proto::wire::batch::v1 as batch;
use tidelog_proto::wire::owner::v1 as owner;
use tidelog_proto::wire::queue::v1 as queue;
use tidelog_proto::wire::v1;

use crate::access::Need::{Cluster, Group, Node, Subscription, Token, Topic};
use crate::access::Use::{Acknowledge, Change, Publish, Read, See};
use crate::access::{Caller, Need};

/// A request, or the first one of a stream.
pub(super) trait Ruled {
    fn needs(&self) -> impl Iterator<Item = Need<'_>> + Send;
}

macro_rules! rules {
    ($it:ident: $($request:ty => $needs:expr;)*) => {
        $(impl Ruled for $request {
            fn needs(&self) -> impl Iterator<Item = Need<'_>> + Send {
                #[allow(unused_variables, reason = "some requests name nothing")]
                let $it = self;
                $needs.into_iter()
            }
        })*
    };
}

rules! { it:
    v1::CreateTopicRequest => [Topic(Change("create topic"), &it.name)];
    v1::GetTopicRequest => [(true, See), (it.for_publishing, Publish), (it.with_hot_keys, Read)]
        .into_iter().filter_map(|(applies, done)| applies.then_some(Topic(done, &it.name)));
    v1::ListTopicsRequest => [Token];
    v1::UpdateTopicRequest => [Topic(Change("alter topic"), &it.name)];
    v1::OffloadTopicRequest => [Topic(Change("offload topic"), &it.name)];
    v1::DeleteTopicRequest => [Topic(Change("delete topic"), &it.name)];

    v1::PublishRequest => [Topic(Publish, &it.topic)];
    v1::FetchRequest => [Topic(Read, &it.topic)];
    batch::PublishRequest => [Topic(Publish, topic_of(&it.target))];
    batch::FetchRequest => [it.target.as_ref().map_or(Token, |target| Topic(Read, &target.topic))];
    batch::GetEndsRequest => [Node];
    owner::AskRequest => [Node];
    owner::PublishPrivateRequest => [Node];

    v1::Hello => [Group(Acknowledge, &it.group)].into_iter().chain(it.topics.iter().map(|it| Topic(Acknowledge, it)));
    v1::ListGroupsRequest => [Token];
    v1::GetGroupRequest => [Group(See, &it.name)];
    v1::CommitOffsetsRequest =>
        [Group(Acknowledge, &it.group)].into_iter().chain(it.offsets.iter().map(|it| Topic(Acknowledge, &it.topic)));
    v1::SeekGroupRequest => [Group(Change("seek group"), &it.group)];
    v1::RedriveGroupRequest => [Group(Change("redrive group"), &it.group)];
    v1::DeleteGroupRequest => [Group(Change("delete group"), &it.name)];

    v1::CreateSubscriptionRequest => [Subscription(Change("create subscription"), &it.topic, &it.name)];
    v1::GetSubscriptionRequest => [Subscription(See, &it.topic, &it.name)];
    v1::ListSubscriptionsRequest => [Topic(See, &it.topic)];
    v1::UpdateSubscriptionRequest => [Subscription(Change("alter subscription"), &it.topic, &it.name)];
    v1::DeleteSubscriptionRequest => [Subscription(Change("delete subscription"), &it.topic, &it.name)];
    v1::ReceiveRequest => [Subscription(Read, &it.topic, &it.subscription)];
    v1::SettleRequest => [Subscription(Acknowledge, &it.topic, &it.subscription)];
    v1::Open => [Subscription(Acknowledge, &it.topic, &it.subscription)];
    v1::PeekRequest => [Subscription(Read, &it.topic, &it.subscription)];
    v1::ExplainRequest => [Subscription(See, &it.topic, &it.subscription)];
    v1::CancelRequest => [Subscription(Change("cancel messages"), &it.topic, &it.subscription)];
    v1::SeekSubscriptionRequest => [Subscription(Change("seek subscription"), &it.topic, &it.subscription)];
    v1::RedriveSubscriptionRequest => [Subscription(Change("redrive subscription"), &it.topic, &it.subscription)];
    v1::PurgeSubscriptionRequest => [Subscription(Change("purge subscription"), &it.topic, &it.subscription)];
    queue::TakeRequest => [Node];
    queue::AskRequest => [Node];
    queue::MeasureRequest => [Node];
    queue::TrimRequest => [Node];
    queue::ReturnRequest => [Node];

    v1::GetClusterRequest => [Token];
    v1::GetTrafficRequest => [Cluster(See, "")];
    v1::DrainBrokerRequest => [Cluster(Change(if it.undo { "undo drain" } else { "drain broker" }), &it.broker)];
    v1::DecommissionBookieRequest =>
        [Cluster(Change(if it.undo { "undo decommission" } else { "decommission bookie" }), &it.bookie)];
    v1::ReplaceMetadataNodeRequest => [Cluster(Change("replace metadata node"), &it.member)];
    v1::ReopenTopicRequest => [Cluster(Change("reopen topic"), &it.topic)];

    v1::CreateTokenRequest => [Cluster(Change("create token"), &it.name)];
    v1::ListTokensRequest => [Cluster(Change("list tokens"), "")];
    v1::RevokeTokenRequest => [Cluster(Change("revoke token"), &it.name)];
    v1::GetCallerRequest => [Token];
}

fn topic_of(target: &Option<batch::Target>) -> &str {
    target.as_ref().map_or("", |target| &target.topic)
}

/// Whom the gate has let through.
pub(super) fn caller<T>(request: &tonic::Request<T>) -> Caller {
    request.extensions().get().cloned().expect("every call passes the gate")
}

/// Fails unless the caller may make this request.
pub(super) async fn check(caller: &Caller, request: &(impl Ruled + Sync)) -> Result<()> {
    for need in request.needs() {
        caller.admit(need).await?;
        if need.purpose() == Some(Read) {
            caller.pace_bytes(0, false).await?;
        }
    }
    Ok(())
}

/// The request of a unary call, if its caller may make it.
pub(super) async fn admit<T: Ruled + Sync>(request: tonic::Request<T>) -> Result<(Caller, T)> {
    let (caller, request) = (caller(&request), request.into_inner());
    check(&caller, &request).await.map(|()| (caller, request))
}
