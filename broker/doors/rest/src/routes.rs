//! Every route. The router and the OpenAPI description are both made from this list.

use tidelog_broker_engine::access::rules::Rule::Token;
use tidelog_broker_engine::access::rules::*;
use tidelog_proto::wire::v1::Action;

use super::route::{Parameter, Route};
use super::{deletions, groups, messages, openapi, operations, subscriptions, tokens, topics, transactions};

pub(super) fn all() -> Vec<Route> {
    [of_topics(), of_groups(), of_subscriptions(), of_transactions(), of_cluster(), of_tokens()]
        .into_iter()
        .flatten()
        .collect()
}

const PAGING: &[Parameter] = &[
    ("after", "string", "Only names that sort after this one, such as the last of the page before"),
    ("max", "integer", "The most to list. A page with fewer is the last"),
];

const ERASING: &[Parameter] = &[("erase", "boolean", "Keep nothing to restore")];

const DECODING: Parameter =
    ("decode", "boolean", "Add what the broker's schema registry makes of each message, if it has one");

const FETCHING: &[Parameter] = &[
    ("offset", "string", "An offset, `earliest` or `latest`"),
    ("time", "string", "In place of `offset`: the first message with this timestamp or a later one"),
    ("last", "integer", "In place of `offset`: so many messages before the end"),
    ("max", "integer", "The most messages"),
    ("max_bytes", "string", "The answer stays under this size, or holds a single message"),
    ("wait", "string", "How long to wait if there is no message yet, such as `5s`"),
    (
        "group",
        "string",
        "Read for this group: get its redriven messages, wait at a growth, and count what it has missed",
    ),
    DECODING,
];

const PEEKING: &[Parameter] = &[
    ("max", "integer", "The most messages"),
    ("blocked", "boolean", "Only those that block a key"),
    ("dead_letters", "boolean", "The dead letters that wait, newest first, in place of unsettled messages"),
    ("page_token", "string", "With `dead_letters`: the `next_page_token` of the answer before"),
    DECODING,
];

#[rustfmt::skip]
fn of_topics() -> Vec<Route> {
    vec![
        Route::new("List topics", "GET /v1/topics", Token, topics::list).query(PAGING).gives([200], "Topics"),
        Route::new("Create topic", "PUT /v1/topics/{topic}", CREATE_TOPIC, topics::create)
            .may_take("TopicChange").gives([200, 201], "Topic"),
        Route::new("Describe topic", "GET /v1/topics/{topic}", SEE_TOPIC, topics::describe)
            .query(&[("hot_keys", "boolean", "Also find the hottest keys, which takes the consume right")])
            .gives([200], "Topic"),
        Route::new("Alter topic", "PATCH /v1/topics/{topic}", ALTER_TOPIC, topics::update)
            .may_take("TopicChange").gives([200], "Topic"),
        Route::new("Delete topic", "DELETE /v1/topics/{topic}", DELETE_TOPIC, deletions::delete_topic)
            .query(ERASING).gives_nothing(),
        Route::new("List deleted", "GET /v1/deleted", Token, deletions::list)
            .query(&[("topic", "string", "Only topics of this name, and its subscriptions")]).gives([200], "Deletions"),
        Route::new("Restore topic", "POST /v1/topics/{topic}/restore", RESTORE_TOPIC, deletions::restore_topic)
            .may_take("Restoration").gives([200], "Topic"),
        Route::new("Erase topic", "POST /v1/topics/{topic}/erase", ERASE_TOPIC, deletions::erase_topic)
            .may_take("Erasure").gives([200], "Deletions"),
        Route::new("Offload topic", "POST /v1/topics/{topic}/offload", OFFLOAD_TOPIC, topics::offload)
            .gives([202], "Topic"),
        Route::new("Publish", "POST /v1/topics/{topic}/messages", PUBLISH, messages::publish)
            .query(&[
                ("acks", "string", "`majority`, the default, `one` or `none`"),
                ("zone", "string", "The publisher's. Messages without a key then go to a partition that is owned there"),
            ])
            .takes("Publish").gives([201, 202, 207], "Published"),
        Route::new("Fetch", "GET /v1/topics/{topic}/partitions/{partition}/messages", READ, messages::fetch)
            .query(FETCHING).gives([200], "Fetched"),
    ]
}

#[rustfmt::skip]
fn of_groups() -> Vec<Route> {
    let offset = |method| format!("{method} /v1/topics/{{topic}}/partitions/{{partition}}/offsets/{{group}}");
    vec![
        Route::new("List groups", "GET /v1/groups", Token, groups::list).query(PAGING).gives([200], "Groups"),
        Route::new("Describe group", "GET /v1/groups/{group}", SEE_GROUP, groups::describe)
            .query(&[("topic", "string", "Only the partitions of this topic")]).gives([200], "Group"),
        Route::new("Delete group", "DELETE /v1/groups/{group}", DELETE_GROUP, groups::delete)
            .gives_nothing(),
        Route::new("Seek group", "POST /v1/groups/{group}/seek", SEEK_GROUP, groups::seek)
            .takes("GroupSeek").gives([200], "Moves"),
        Route::new("Redrive group", "POST /v1/groups/{group}/redrive", REDRIVE_GROUP, groups::redrive)
            .may_take("GroupRedrive").gives([200], "Redriven"),
        Route::new("Get offset", &offset("GET"), SEE_GROUP, groups::offset).gives([200], "GroupPartition"),
        Route::new("Commit offset", &offset("PUT"), COMMIT, groups::commit)
            .takes("Commit").gives_nothing(),
    ]
}

#[rustfmt::skip]
fn of_subscriptions() -> Vec<Route> {
    use subscriptions::*;

    let at = |method, rest| format!("{method} /v1/topics/{{topic}}/subscriptions/{{subscription}}{rest}");
    let settling = |route: Route, schema| route.takes(schema).gives_nothing().gives([200], "Stale");
    let message = "/partitions/{partition}/messages/{offset}";
    vec![
        Route::new("List subscriptions", "GET /v1/topics/{topic}/subscriptions", SEE_TOPIC, list)
            .gives([200], "Subscriptions"),
        Route::new("Create subscription", &at("PUT", ""), CREATE_SUBSCRIPTION, create)
            .may_take("SubscriptionChange").gives([200, 201], "Subscription"),
        Route::new("Describe subscription", &at("GET", ""), SEE_SUBSCRIPTION, describe)
            .query(&[("workers", "boolean", "Also list its workers, and what each holds")])
            .gives([200], "CountedSubscription"),
        Route::new("Alter subscription", &at("PATCH", ""), ALTER_SUBSCRIPTION, update)
            .may_take("SubscriptionChange").gives([200], "CountedSubscription"),
        Route::new("Delete subscription", &at("DELETE", ""), DELETE_SUBSCRIPTION, deletions::delete_subscription)
            .query(ERASING).gives_nothing(),
        Route::new("Restore subscription", &at("POST", "/restore"), RESTORE_SUBSCRIPTION, deletions::restore_subscription)
            .may_take("Restoration").gives([200], "Subscription"),
        Route::new("Erase subscription", &at("POST", "/erase"), ERASE_SUBSCRIPTION, deletions::erase_subscription)
            .may_take("Erasure").gives([200], "Deletions"),
        Route::new("Receive", &at("POST", "/receive"), RECEIVE, receive)
            .may_take("Receive").gives([200], "Deliveries"),
        settling(Route::new("Ack", &at("POST", "/ack"), SETTLE, settle::<{ Action::Ack as i32 }>), "Ack"),
        settling(Route::new("Nack", &at("POST", "/nack"), SETTLE, settle::<{ Action::Nack as i32 }>), "Nack"),
        settling(Route::new("Reject", &at("POST", "/reject"), SETTLE, settle::<{ Action::Reject as i32 }>), "Reject"),
        settling(Route::new("Extend", &at("POST", "/extend"), SETTLE, settle::<{ Action::Extend as i32 }>), "Extend"),
        settling(Route::new("Release", &at("POST", "/release"), SETTLE, settle::<{ Action::Release as i32 }>), "Release"),
        Route::new("Cancel messages", &at("POST", "/cancel"), CANCEL_MESSAGES, cancel)
            .takes("Cancel").gives([200], "Cancelled"),
        Route::new("Seek subscription", &at("POST", "/seek"), SEEK_SUBSCRIPTION, seek)
            .takes("SubscriptionSeek").gives_nothing().gives([200], "SeekPreview"),
        Route::new("Redrive subscription", &at("POST", "/redrive"), REDRIVE_SUBSCRIPTION, redrive)
            .may_take("SubscriptionRedrive").gives([200], "Redriven"),
        Route::new("Purge subscription", &at("POST", "/purge"), PURGE_SUBSCRIPTION, purge)
            .may_take("Purge").gives([200], "Purged"),
        Route::new("Peek", &at("GET", "/peek"), RECEIVE, peek)
            .query(PEEKING).gives([200], "Peeked"),
        Route::new("Explain message", &at("GET", message), SEE_SUBSCRIPTION, explain).gives([200], "Explanation"),
    ]
}

#[rustfmt::skip]
fn of_transactions() -> Vec<Route> {
    vec![
        // Its body names what it needs rights on.
        Route::new("Transact", "POST /v1/transactions", Token, transactions::transact)
            .takes("Actions").gives([200], "Transacted"),
        Route::new("List transactions", "GET /v1/transactions", Token, transactions::list)
            .query(&[("topic", "string", "Only those that publish or ack in this topic")]).gives([200], "Transactions"),
        Route::new("Abort transaction", "DELETE /v1/transactions/{transaction}", ABORT_TRANSACTION, transactions::abort)
            .gives_nothing(),
    ]
}

#[rustfmt::skip]
fn of_cluster() -> Vec<Route> {
    use operations::*;

    let at = |method, rest| format!("{method} /v1/cluster{rest}");
    let (broker, bookie) = ("/brokers/{broker}/drain", "/bookies/{bookie}/decommission");
    let member = "/metadata/{member}/replace";
    vec![
        Route::new("Describe cluster", &at("GET", ""), Token, describe).gives([200], "Cluster"),
        Route::new("Get traffic", &at("GET", "/traffic"), MONITOR, traffic).gives([200], "Traffic"),
        Route::new("Drain broker", &at("PUT", broker), DRAIN_BROKER, drain).gives([202], "NodeId"),
        Route::new("Undo drain", &at("DELETE", broker), UNDO_DRAIN, drain).gives([200], "NodeId"),
        Route::new("Decommission bookie", &at("PUT", bookie), DECOMMISSION_BOOKIE, decommission)
            .gives([202], "NodeId"),
        Route::new("Undo decommission", &at("DELETE", bookie), UNDO_DECOMMISSION, decommission)
            .gives([200], "NodeId"),
        Route::new("Replace metadata node", &at("POST", member), REPLACE_METADATA_NODE, replace_member)
            .takes("Replacement").gives_nothing(),
        Route::new("Reopen topic", &at("POST", "/topics/{topic}/reopen"), REOPEN_TOPIC, reopen)
            .query(&[("accept", "string", "An earlier `statement`"), ("object", "string", "A damaged object")])
            .gives([200], "Reopening"),
        Route::new("Describe API", "GET /v1/openapi.json", Token, openapi::serve).gives([200], "Description"),
    ]
}

#[rustfmt::skip]
fn of_tokens() -> Vec<Route> {
    vec![
        Route::new("List tokens", "GET /v1/tokens", LIST_TOKENS, tokens::list)
            .gives([200], "Tokens"),
        Route::new("Create token", "POST /v1/tokens", CREATE_TOKEN, tokens::create)
            .takes("TokenRequest").gives([201], "NewToken"),
        Route::new("Rotate token", "POST /v1/tokens/{token}/rotate", ROTATE_TOKEN, tokens::rotate)
            .may_take("Rotation").gives([200], "NewToken"),
        Route::new("Revoke token", "DELETE /v1/tokens/{token}", REVOKE_TOKEN, tokens::revoke)
            .gives_nothing(),
        Route::new("Describe caller", "GET /v1/caller", Token, tokens::caller).gives([200], "Caller"),
        Route::new("Get access key", "GET /v1/caller/access-key", Token, tokens::access_key).gives([200], "AccessKey"),
    ]
}
