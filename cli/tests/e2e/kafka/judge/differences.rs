//! Where Tidelog answers otherwise than Kafka, and why. `docs/kafka.md` has a row for each.

use super::fields::{ABSENT, Found};
use crate::harness::in_repository;

pub(super) struct Difference {
    pub(super) what: &'static str,
    why: &'static str,
    /// The ends of the fields' paths, each with Kafka's value and Tidelog's, or [`ANY`].
    fields: &'static [(&'static str, &'static str, &'static str)],
}

const ANY: &str = "*";

pub(super) const DIFFERENCES: &[Difference] = &[
    Difference {
        what: "ids, and the words and fields that come with an error",
        why: "each cluster picks its own",
        fields: &[
            ("error_message", ANY, ANY),
            (".aborted_transactions", "[]", "None"),
            (".partition_responses.log_start_offset", "-1", ANY),
            (".cluster_id", ANY, ANY),
            (".port", ANY, ANY),
            ("_id", "1", ANY),
            ("_nodes", "[1]", ANY),
            ("InitProducerIdResponse.producer_id", ANY, ANY),
            ("CreateTopicsResponse.topics.topic_id", ANY, "00000000-0000-0000-0000-000000000000"),
        ],
    },
    Difference {
        what: "requests and features that are not listed above",
        why: "they are for Kafka Streams' own protocol, or between Kafka's own brokers",
        fields: &[
            ("[share.version].min_version", "0", "1"),
            ("supported_features[share.version]", ABSENT, "present"),
            ("api_keys[24].max_version", "5", "3"),
            ("[transaction.version].min_version", "0", "2"),
            ("supported_features[transaction.version]", ABSENT, "present"),
            (".api_keys", "present", ABSENT),
            ("_features", "present", ABSENT),
            (".finalized_features_epoch", ANY, "0"),
            ("[group.version].min_version", "0", "1"),
            ("supported_features[group.version]", ABSENT, "present"),
        ],
    },
    Difference {
        what: "the defaults of `segment.bytes`, `segment.ms`, `min.insync.replicas`, the limits on size, and `message.timestamp.after.max.ms`",
        why: "they are [Tidelog's](rest.md#topics), whichever door creates a topic",
        fields: &[
            ("[segment.bytes].value", "1073741824", "268435456"),
            ("[segment.ms].value", "604800000", "3600000"),
            ("[min.insync.replicas].config_source", "3", "5"),
            ("[max.message.bytes].value", "1048588", "8388608"),
            ("[max.decompressed.message.bytes].value", "2147483639", "8388608"),
            ("[message.timestamp.after.max.ms].value", "3600000", "9223372036854775807"),
        ],
    },
    Difference {
        what: "a compacted topic that gains `delete` gets no retention that was not set",
        why: "a default must not take its oldest keys",
        fields: &[("[retention.ms].value", "604800000", "-1"), ("[retention.ms].config_source", "5", "1")],
    },
    Difference {
        what: "leader epochs rise when a topic grows",
        why: "its old partitions are handed over once",
        fields: &[(".partitions.leader_epoch", "0", ANY)],
    },
    Difference {
        what: "a log dir has no size, and a partition's size includes the headers of entries",
        why: "brokers have no disks",
        fields: &[(".log_dir", ANY, "tidelog"), ("_bytes", ANY, "-1"), (".partition_size", ANY, ANY)],
    },
    Difference {
        what: "a producer's last timestamp is when its last batch arrived, and a resend is not told its time of appending",
        why: "a partition remembers only that time",
        fields: &[(".last_timestamp", ANY, ANY), (".log_append_time_ms", ANY, "-1")],
    },
    Difference {
        what: "a member that waits for partitions sends a heartbeat each second, and members have epochs of their own",
        why: "it gets them sooner, and an epoch is the number of a member's assignment",
        fields: &[
            (".heartbeat_interval_ms", "5000", "1000"),
            (".member_epoch", ANY, ANY),
            (".group_epoch", ANY, ANY),
            (".assignment_epoch", ANY, ANY),
        ],
    },
    Difference {
        what: "a group without members is a classic group of consumers",
        why: "a group is its offsets, and any protocol may use it next",
        fields: &[
            ("ConsumerGroupDescribeResponse.groups.error_code", "0", "69"),
            ("ListGroupsResponse.groups", ANY, ANY),
            (".group_type", "consumer", "classic"),
            (".protocol_type", "", "consumer"),
        ],
    },
    Difference {
        what: "a group with neither members nor offsets does not exist",
        why: "Kafka keeps such a group until its next sweep",
        fields: &[
            ("DeleteGroupsResponse.results.error_code", "0", "69"),
            ("DescribeGroupsResponse.groups.error_code", "0", "69"),
        ],
    },
    Difference {
        what: "DescribeGroups describes a group of the consumer protocol too",
        why: "older tools then show it",
        fields: &[
            ("DescribeGroupsResponse.groups.error_code", "69", "0"),
            ("DescribeGroupsResponse.groups.group_state", "Dead", ANY),
            ("DescribeGroupsResponse.groups.members", ABSENT, "present"),
            ("DescribeGroupsResponse.groups.protocol_data", "", ANY),
        ],
    },
    Difference {
        what: "a generation from the future is told of a rebalance",
        why: "an earlier coordinator may have begun it",
        fields: &[("HeartbeatResponse.error_code", "22", "27")],
    },
    Difference {
        what: "InitProducerId over an open transaction raises the epoch by one, not two",
        why: "the abort and the new epoch are one decision",
        fields: &[("InitProducerIdResponse.producer_epoch", "2", "1")],
    },
    Difference {
        what: "a request with two faults may be refused for the other one",
        why: "the order of checks is no promise",
        fields: &[
            ("AlterConfigsResponse.responses.error_code", "40", "3"),
            ("AlterConfigsResponse.responses.error_code", "40", "17"),
            ("OffsetCommitResponse.topics.partitions.error_code", ANY, "12"),
        ],
    },
];

pub(super) fn excuse(found: &Found) -> Option<&'static Difference> {
    DIFFERENCES.iter().find(|difference| difference.fields.iter().any(|field| fits(found, *field)))
}

fn fits(found: &Found, (end, kafka, tidelog): (&str, &str, &str)) -> bool {
    (found.field().ends_with(end) || found.path.ends_with(end))
        && [ANY, &found.kafka].contains(&kafka)
        && [ANY, &found.tidelog].contains(&tidelog)
}

#[test]
fn the_docs_list_each_difference() {
    let docs = std::fs::read_to_string(in_repository("docs/kafka.md")).unwrap();
    let rows =
        String::from_iter(DIFFERENCES.iter().map(|Difference { what, why, .. }| format!("| {what} | {why} |\n")));
    assert!(docs.contains(&format!("|---|---|\n{rows}\n")), "the table must be:\n{rows}");
}
