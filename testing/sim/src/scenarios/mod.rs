//! The scenarios: the random storm, and scripts that each replay a fault that some broker has had.

mod cloud;
mod compaction;
mod counting;
mod deferring;
mod full;
mod gaps;
mod groups;
mod healing;
mod healthy;
mod history;
mod ids;
mod keeping;
mod lagging;
mod redriving;
mod resending;
mod restores;
mod sleep;
mod storeless;
mod take_over;
mod tiering;
mod times;
mod transactions;
mod turns;
mod wide;

use std::time::Duration;

use self::transactions::{ending, offsets, reading};
use crate::cluster::Script;
use crate::dice::Dice;
use crate::node::Shape;
use crate::storm;

pub(crate) const STORM: &str = "storm";

const SECOND: Duration = Duration::from_secs(1);

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) shape: fn(&Dice) -> Shape,
    pub(crate) run: Script,
}

macro_rules! scenarios {
    ($($module:ident::$script:ident $(on $shape:expr)?,)*) => {
        pub(crate) const ALL: &[Scenario] = &[
            Scenario { name: STORM, shape: storm::shape, run: |cluster| Box::pin(storm::run(cluster)) },
            Scenario {
                name: "storm_of_transactions",
                shape: storm::shape,
                run: |cluster| Box::pin(storm::run_on_transactions(cluster)),
            },
            Scenario { name: "storm_of_way_back", shape: storm::shape, run: |cluster| Box::pin(storm::run_on_way_back(cluster)) },
            Scenario { name: "storm_of_sqs", shape: storm::shape, run: |cluster| Box::pin(storm::run_on_sqs(cluster)) },
            Scenario {
                name: "storm_of_shares",
                shape: storm::shape,
                run: |cluster| Box::pin(storm::run_on_share_group(cluster)),
            },
            $(Scenario {
                name: stringify!($script),
                shape: |_| [$($shape,)? Shape::USUAL][0],
                run: |cluster| Box::pin(async move { $module::$script(&cluster).await }),
            },)*
        ];
    };
}

scenarios! {
    take_over::power_fails_on_every_node,
    take_over::late_append_past_a_lost_fence_is_not_confirmed,
    take_over::fence_outlives_a_restart_of_the_bookies,
    take_over::silence_of_a_wiped_bookie_is_no_evidence,
    take_over::frozen_owner_confirms_nothing_and_sends_clients_on,
    take_over::deposed_owner_never_says_past_the_end,
    take_over::deposed_owner_never_refuses_a_sequence,
    take_over::publishing_and_fetching_outlast_the_metadata_quorum,
    lagging::name_that_has_passed_on_is_never_said_to_be_gone on Shape { has_store: true, ..Shape::USUAL },
    lagging::deposed_owner_gives_no_bound_that_leaves_a_message_out,
    lagging::deposed_owner_does_not_say_that_a_seek_skips_what_is_settled,
    resending::publish_without_storage_is_an_error,
    resending::resend_after_two_bookies_return_is_stored_once,
    resending::five_unanswered_batches_get_their_first_offsets,
    resending::resending_all_through_a_take_over_stores_one_copy,
    resending::sequences_survive_through_checkpoints,
    restores::restored_bookie_is_no_evidence,
    restores::restored_bookie_heals_while_its_partition_is_idle,
    restores::restored_bookie_does_not_forget_a_fence,
    restores::restored_metadata_node_elects_no_member_that_lags,
    healing::flipped_bit_is_repaired,
    healing::file_cut_short_is_repaired,
    healing::slow_bookie_slows_no_producer_and_catches_up,
    healing::full_bookie_restarts_serves_and_takes_writes_again on healing::SMALL_DISKS,
    healing::each_bookie_is_wiped_in_turn,
    healing::repair_ends_though_interrupted_twenty_times on healing::SLOW_REPAIR,
    tiering::reader_crosses_from_bucket_to_bookie_to_cache on tiering::THREE_TIERS,
    tiering::publishing_outlasts_a_minute_of_503_and_a_take_over on tiering::TIERED,
    tiering::bucket_ends_empty_after_deaths_in_an_upload_and_a_deletion on tiering::TIERED,
    tiering::tiered_messages_are_read_with_every_bookie_down on tiering::TIERED,
    tiering::lookup_by_time_works_across_tiers on tiering::TIERED,
    tiering::small_objects_are_merged on tiering::TIERED,
    tiering::retention_frees_a_silent_topic_and_remembers_its_producer on tiering::TIERED,
    tiering::full_bookies_wait_for_the_store_and_drop_nothing on tiering::SMALL_DISKS,
    tiering::partition_is_reopened_from_its_last_copy,
    deferring::delayed_message_outlasts_retention_a_take_over_and_a_seek_to_the_start on tiering::TIERED,
    deferring::damaged_object_with_delayed_messages_is_given_up_and_its_queue_goes_on on tiering::TIERED,
    deferring::more_delayed_messages_than_a_deferral_lists_are_kept_without_the_others on tiering::TIERED,
    history::long_history_is_read_by_offset_and_time_and_expires on tiering::TIERED,
    history::manifests_outlast_deaths_and_lost_answers_at_every_step on tiering::TIERED,
    history::manifest_that_is_damaged_or_missing_loses_nothing on tiering::TIERED,
    history::object_inside_a_manifest_is_given_up_alone on tiering::TIERED,
    history::archived_history_is_compacted_once_its_topic_is on tiering::TIERED,
    compaction::read_completes_though_its_object_is_replaced on tiering::TIERED,
    compaction::lost_answer_to_a_compaction_settles on tiering::TIERED,
    compaction::paused_reader_sees_the_delete_within_the_grace_period on tiering::TIERED,
    storeless::table_takes_far_more_than_its_disks_hold on full::SMALL_DISKS,
    storeless::compacted_messages_outlive_each_of_their_first_bookies on Shape { bookies: 4, ..Shape::USUAL },
    storeless::compacted_messages_move_to_a_store_that_comes_later,
    storeless::compacted_messages_that_are_lost_can_be_given_up,
    compaction::reading_ends_though_the_last_message_is_compacted_away on tiering::THREE_TIERS,
    keeping::no_wall_clock_shortens_retention_or_a_tombstones_grace on tiering::TIERED,
    keeping::raising_replicas_copies_all_that_a_topic_holds,
    full::full_cluster_of_many_partitions_is_drained_and_rests on full::SMALL_DISKS,
    full::rejects_on_full_bookies_become_dead_letters on full::SMALL_DISKS,
    full::large_message_is_refused_and_leaves_the_reserve on full::SMALL_DISKS,
    full::full_cluster_that_nobody_drains_says_so_and_rests on full::SMALL_DISKS,
    full::full_cluster_is_drained_twice_while_nodes_die on full::SMALL_DISKS,
    groups::group_reads_on_while_metadata_is_down_and_commits_later,
    groups::member_keeps_its_place_when_its_coordinator_fails,
    groups::silent_stream_does_not_remove_a_member_that_is_on_another,
    groups::member_reads_on_after_a_moment_with_many_partitions,
    groups::group_keeps_keys_in_order_while_members_come_and_go,
    groups::commit_past_the_end_is_refused_on_a_stream_that_has_not_polled,
    redriving::redrive_gives_its_group_the_counted_letters_and_nobody_else,
    redriving::seek_to_a_time_keeps_what_has_returned_to_the_subscription,
    redriving::keyless_letter_returns_to_a_topic_that_has_become_compacted,
    redriving::group_leaves_the_letters_of_a_subscription_in_its_dead_letter_topic,
    counting::what_compaction_has_removed_is_not_counted on tiering::TIERED,
    counting::jump_after_a_loss_is_not_counted,
    counting::what_has_returned_to_one_subscription_is_not_counted on tiering::TIERED,
    counting::group_with_one_offset_lags_everywhere_and_seeks_as_was_shown,
    gaps::group_passes_a_growth_that_follows_a_loss,
    gaps::dead_letters_that_compaction_removes_leave_the_count on tiering::TIERED,
    gaps::dead_letters_in_a_former_topic_are_found_after_a_loss on tiering::TIERED,
    gaps::message_that_a_queue_has_read_is_explained_as_removed_once_it_is,
    ids::ids_hold_beside_a_thousand_idle_partitions on ids::SMALL,
    ids::ids_that_objects_leave_out_outlast_the_loss_of_every_bookie on tiering::TIERED,
    ids::more_ids_than_a_checkpoint_takes_outlast_take_overs_and_then_expire on ids::SMALL,
    ids::publisher_waits_while_the_memory_for_ids_is_full on ids::FORGETFUL,
    ids::ids_and_producers_outlast_clocks_that_jump_ahead,
    ids::id_that_is_repeated_across_growths_is_stored_once,
    times::message_dated_2099_spoils_no_lookup_in_any_tier on tiering::TIERED,
    times::messages_that_are_all_dated_ahead_or_back_are_found_by_their_dates,
    ending::late_end_of_a_transaction_does_not_end_the_next,
    ending::produce_after_the_abort_is_refused_and_holds_nobody_up,
    ending::commit_outlasts_its_lost_answer_and_its_coordinator,
    ending::topic_that_is_created_again_has_nothing_of_an_open_transaction,
    ending::producer_whose_epoch_runs_out_goes_on_under_a_new_id on ids::SMALL,
    offsets::successor_repeats_the_work_of_an_application_that_died_once,
    offsets::stable_offset_of_a_group_is_never_older_than_a_confirmed_commit,
    offsets::member_waits_for_the_outcome_of_a_pending_offset,
    reading::marker_wakes_a_reader_at_the_stable_offset,
    reading::aborted_transaction_across_tiers_is_skipped_from_any_offset on tiering::THREE_TIERS,
    reading::aborted_messages_stay_hidden_once_their_owner_has_forgotten_them on reading::CACHED,
    reading::compaction_keeps_the_committed_value_under_an_aborted_one on tiering::TIERED,
    turns::fair_keys_alternate_though_one_has_all_the_older_messages,
    turns::messages_follow_the_first_of_their_key_whatever_their_priority,
    wide::receive_finds_whatever_wakes_an_empty_queue,
    wide::priorities_hold_and_partitions_take_turns_among_many,
    sleep::sleeping_queues_keep_their_totals_and_wake_for_a_message,
    sleep::publishes_and_receives_that_meet_a_partition_falling_asleep_lose_nothing,
    sleep::commits_go_to_no_broker_and_are_known_at_each,
    cloud::slow_cluster_elects_keeps_its_leader_and_restarts_in_turn,
    cloud::node_whose_name_is_stale_is_not_ready_and_stops_no_publish,
    cloud::snapshots_pass_a_stuck_sweep_and_are_missed_when_they_fail on tiering::TIERED,
    healthy::nothing_moves_or_repeats_while_every_timer_fires on healthy::SHAPE,
}

pub(crate) fn named(name: &str) -> Result<&'static Scenario, String> {
    ALL.iter()
        .find(|scenario| scenario.name == name)
        .ok_or_else(|| format!("no scenario is called {name:?}; see `list`"))
}
