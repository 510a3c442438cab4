//! Holds the model to the API's own descriptions, so that nothing can be added to the API without being drawn.
//!
//! A sequence notes what it has really sent: each method that succeeded, and each field and choice in its requests.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_types::{FieldDescriptorProto, FileDescriptorSet};
use tidelog_proto::wire::DESCRIPTORS;

/// The one operation that only Kafka's door has, and the one that only the command line has.
pub(super) const DELETE_RECORDS: &str = "Kafka/DeleteRecords";
pub(super) const RECOVER: &str = "Bucket/Recover";

/// What the transactions of Kafka's clients are made of.
pub(super) const INIT_PRODUCER: &str = "Kafka/InitProducerId";
pub(super) const ADD_PARTITIONS: &str = "Kafka/AddPartitionsToTxn";
pub(super) const ADD_OFFSETS: &str = "Kafka/AddOffsetsToTxn";
pub(super) const PRODUCE: &str = "Kafka/Produce";
pub(super) const OFFSET_COMMIT: &str = "Kafka/TxnOffsetCommit";
pub(super) const END: &str = "Kafka/EndTxn";
pub(super) const FETCH: &str = "Kafka/Fetch";

/// What a member of one of Kafka's share groups does.
pub(super) const SHARE_HEARTBEAT: &str = "Kafka/ShareGroupHeartbeat";
pub(super) const SHARE_FETCH: &str = "Kafka/ShareFetch";
pub(super) const SHARE_ACKNOWLEDGE: &str = "Kafka/ShareAcknowledge";

/// The actions of the SQS API that the model knows.
#[rustfmt::skip]
const SQS: &[&str] = &[
    "SendMessage", "SendMessageBatch", "ReceiveMessage", "DeleteMessage", "DeleteMessageBatch", "ChangeMessageVisibility",
    "ChangeMessageVisibilityBatch", "GetQueueAttributes", "CreateQueue", "PurgeQueue", "DeleteQueue",
];

/// The fields that are left out, each with the reason.
const LEFT_OUT: &[(&str, &str)] = &[
    ("ListTopicsRequest.page_token", "a page holds thousands"),
    ("ListGroupsRequest.page_token", "a page holds thousands"),
    ("ListTokensRequest.page_token", "a page holds thousands"),
    ("PeekRequest.page_token", "each page is held to all letters; a test on real processes pages through them"),
    ("ReopenTopicRequest.objects", "no object is damaged here"),
    ("Heartbeat.cut_off", "only an answer has it"),
    ("Hello.member_id", "no stream breaks here; the storm's members resume"),
];

/// Each route of REST by its operation's id, and the method that does the same.
#[rustfmt::skip]
const ROUTES: &[(&str, &[&str])] = &[
    ("Topics/ListTopics", &["list_topics"]),
    ("Topics/CreateTopic", &["create_topic"]),
    ("Topics/GetTopic", &["describe_topic"]),
    ("Topics/UpdateTopic", &["alter_topic"]),
    ("Topics/DeleteTopic", &["delete_topic"]),
    ("Topics/ListDeleted", &["list_deleted"]),
    ("Topics/RestoreTopic", &["restore_topic"]),
    ("Topics/EraseTopic", &["erase_topic"]),
    ("Topics/OffloadTopic", &["offload_topic"]),
    ("Messages/Publish", &["publish"]),
    ("Messages/Fetch", &["fetch"]),
    ("Groups/ListGroups", &["list_groups"]),
    ("Groups/GetGroup", &["describe_group", "get_offset"]),
    ("Groups/DeleteGroup", &["delete_group"]),
    ("Groups/SeekGroup", &["seek_group"]),
    ("Groups/RedriveGroup", &["redrive_group"]),
    ("Groups/CommitOffsets", &["commit_offset"]),
    ("Subscriptions/ListSubscriptions", &["list_subscriptions"]),
    ("Subscriptions/CreateSubscription", &["create_subscription"]),
    ("Subscriptions/GetSubscription", &["describe_subscription"]),
    ("Subscriptions/UpdateSubscription", &["alter_subscription"]),
    ("Subscriptions/DeleteSubscription", &["delete_subscription"]),
    ("Subscriptions/RestoreSubscription", &["restore_subscription"]),
    ("Subscriptions/EraseSubscription", &["erase_subscription"]),
    ("Subscriptions/Receive", &["receive"]),
    ("Subscriptions/Settle", &["ack", "nack", "reject", "extend", "release"]),
    ("Subscriptions/Cancel", &["cancel_messages"]),
    ("Subscriptions/SeekSubscription", &["seek_subscription"]),
    ("Subscriptions/RedriveSubscription", &["redrive_subscription"]),
    ("Subscriptions/PurgeSubscription", &["purge_subscription"]),
    ("Subscriptions/Peek", &["peek"]),
    ("Subscriptions/Explain", &["explain_message"]),
    ("Transactions/Transact", &["transact"]),
    ("Transactions/ListTransactions", &["list_transactions"]),
    ("Transactions/ForceAbort", &["abort_transaction"]),
    ("Cluster/GetCluster", &["describe_cluster"]),
    ("Cluster/GetTraffic", &["get_traffic"]),
    ("Cluster/DrainBroker", &["drain_broker", "undo_drain"]),
    ("Cluster/DecommissionBookie", &["decommission_bookie", "undo_decommission"]),
    ("Cluster/ReplaceMetadataNode", &["replace_metadata_node"]),
    ("Cluster/ReopenTopic", &["reopen_topic"]),
    ("Tokens/ListTokens", &["list_tokens"]),
    ("Tokens/CreateToken", &["create_token"]),
    ("Tokens/RotateToken", &["rotate_token"]),
    ("Tokens/RevokeToken", &["revoke_token"]),
    ("Tokens/GetCaller", &["describe_caller"]),
    ("Tokens/GetAccessKey", &["get_access_key"]),
];

/// The route that serves the description itself, and acts on nothing.
const DESCRIPTION: &str = "describe_api";

/// What the `.proto` files say. Types go by their names without the package.
pub(crate) struct Api {
    /// Each method's request.
    methods: BTreeMap<String, String>,
    messages: BTreeMap<String, Vec<FieldDescriptorProto>>,
    /// Each enum's choices by number, without the unspecified one.
    choices: BTreeMap<String, BTreeMap<u64, String>>,
}

impl Api {
    pub(crate) fn read() -> Self {
        let files = FileDescriptorSet::decode(DESCRIPTORS).expect("the build has made them").file;
        let (mut methods, mut messages, mut choices) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        for file in files.into_iter().filter(|file| file.package() == "tidelog.v1") {
            for (service, method) in file.service.iter().flat_map(|it| it.method.iter().map(move |one| (it, one))) {
                methods.insert(format!("{}/{}", service.name(), method.name()), short(method.input_type()).to_owned());
            }
            for kind in &file.enum_type {
                let values = kind.value.iter().skip(1).map(|value| (value.number() as u64, value.name().to_owned()));
                choices.insert(kind.name().to_owned(), values.collect());
            }
            messages.extend(file.message_type.into_iter().map(|message| (message.name().to_owned(), message.field)));
        }
        Self { methods, messages, choices }
    }

    /// All that a campaign must draw and that is not among `drawn`.
    pub(crate) fn undrawn(&self, drawn: &BTreeSet<String>) -> Vec<String> {
        let mut wanted = BTreeSet::from(
            [DELETE_RECORDS, RECOVER, SHARE_HEARTBEAT, SHARE_FETCH, SHARE_ACKNOWLEDGE].map(str::to_owned),
        );
        wanted.extend(
            [INIT_PRODUCER, ADD_PARTITIONS, ADD_OFFSETS, PRODUCE, OFFSET_COMMIT, END, FETCH].map(str::to_owned),
        );
        wanted.extend(SQS.iter().map(|action| format!("SQS/{action}")));
        for (method, request) in &self.methods {
            wanted.insert(method.clone());
            self.list(method, request, &mut wanted);
        }
        let description = tidelog_broker::openapi_description();
        let paths = description["paths"].as_object().into_iter().flat_map(|paths| paths.values());
        let routes = paths.filter_map(|path| path.as_object()).flat_map(|path| path.values());
        for route in routes.filter_map(|route| route["operationId"].as_str()).filter(|id| *id != DESCRIPTION) {
            let method = ROUTES.iter().find(|(_, routes)| routes.contains(&route));
            wanted.insert(method.map_or_else(|| format!("REST/{route}"), |(method, _)| (*method).to_owned()));
        }
        wanted.difference(drawn).cloned().collect()
    }

    /// Notes the fields and choices that a request to `method` has.
    pub(super) fn note(&self, method: &str, request: &impl Message, drawn: &mut BTreeSet<String>) {
        self.walk(method, &self.methods[method], &request.encode_to_vec(), drawn);
    }

    fn list(&self, method: &str, message: &str, wanted: &mut BTreeSet<String>) {
        for field in self.messages.get(message).into_iter().flatten() {
            let (name, kind) = (field_name(method, message, field), short(field.type_name()));
            if LEFT_OUT.iter().all(|(left_out, _)| *left_out != name) && wanted.insert(name) {
                wanted.extend(self.choices.get(kind).into_iter().flat_map(|choices| choices.values().cloned()));
                self.list(method, kind, wanted);
            }
        }
    }

    fn walk(&self, method: &str, message: &str, mut bytes: &[u8], drawn: &mut BTreeSet<String>) {
        const SOUND: &str = "it has just been encoded";
        let Some(fields) = self.messages.get(message) else { return };
        while !bytes.is_empty() {
            let (number, wire_type) = decode_key(&mut bytes).expect(SOUND);
            let field = fields.iter().find(|field| field.number() == number as i32).expect(SOUND);
            let (kind, mut value) = (short(field.type_name()), bytes);
            skip_field(wire_type, number, &mut bytes, DecodeContext::default()).expect(SOUND);
            drawn.insert(field_name(method, message, field));
            let first = decode_varint(&mut value).unwrap_or_default();
            match wire_type {
                WireType::LengthDelimited => self.walk(method, kind, &value[..first as usize], drawn),
                _ => drawn.extend(self.choices.get(kind).and_then(|choices| choices.get(&first)).cloned()),
            }
        }
    }
}

/// To change a setting is another thing than to create something with it.
fn field_name(method: &str, message: &str, field: &FieldDescriptorProto) -> String {
    let is_change = method.contains("/Update") && message.ends_with("Settings");
    format!("{message}.{}{}", field.name(), if is_change { "(changed)" } else { "" })
}

fn short(type_name: &str) -> &str {
    type_name.trim_start_matches(".tidelog.v1.")
}

#[cfg(test)]
mod tests {
    use tidelog_proto::wire::v1;

    use super::*;

    #[test]
    fn a_method_a_setting_or_a_choice_is_missed_until_it_has_been_sent() {
        let (api, mut drawn) = (Api::read(), BTreeSet::new());
        let missed = |drawn: &_| {
            let names = ["Subscriptions/Cancel", "SubscriptionSettings.mode", "SubscriptionSettings.mode(changed)"];
            names.into_iter().chain(["MODE_FIFO"]).filter(|name| api.undrawn(drawn).contains(&(*name).into())).count()
        };
        assert_eq!(missed(&drawn), 4);
        let settings = Some(v1::SubscriptionSettings { mode: Some(v1::Mode::Fifo.into()), ..Default::default() });
        let request = v1::CreateSubscriptionRequest { settings, ..Default::default() };
        api.note("Subscriptions/CreateSubscription", &request, &mut drawn);
        assert_eq!(missed(&drawn), 2);
    }
}
