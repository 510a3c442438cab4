//! confluent-kafka and aiokafka. What each test does and asserts is in its function under `python/`.

use super::python;
use crate::harness::{Cluster, run};

macro_rules! scripts {
    ($($script:ident on $cluster:expr => $($function:ident),*;)*) => {$(
        mod $script {
            use super::*;
            $(
                #[test]
                fn $function() {
                    run(&mut python(&$cluster, stringify!($script), stringify!($function))).success();
                }
            )*
        }
    )*};
}

scripts! {
    with_confluent on Cluster::start(1, 3, 2) =>
        messages_are_the_same_through_kafka_and_rest,
        topics_are_administered,
        a_group_shares_its_members_and_offsets_with_rest,
        a_healthy_member_outlasts_its_session_timeout_and_is_assigned_once,
        a_commit_past_the_end_succeeds_and_skips_no_later_message,
        a_message_dated_2099_is_found_as_kafka_finds_it_until_it_is_gone,
        a_redrive_reaches_no_kafka_consumer_and_is_refused_to_a_kafka_group,
        a_cooperative_member_gives_up_only_what_moves,
        a_static_member_restarts_without_a_rebalance_and_fences_its_last_process,
        an_eager_group_changes_its_protocol_member_by_member_and_reads_each_message_once,
        a_cooperative_group_changes_its_protocol_member_by_member_and_reads_each_message_once,
        a_pattern_finds_later_topics_and_ranges_keep_their_partitions_together,
        a_share_consumer_gets_only_what_is_committed_and_again_what_it_releases,
        a_transaction_hides_its_messages_and_offsets_until_it_commits_and_fences_its_predecessor;
    with_aiokafka on Cluster::start(1, 3, 2) =>
        every_codec_is_produced_and_consumed,
        a_group_shares_partitions_and_is_administered,
        topics_are_administered,
        only_what_is_committed_is_read;
}
