//! The scenarios: the random storm, and scripts that each replay a fault that some broker has had.

mod healing;
mod resending;
mod take_over;

use crate::cluster::Script;
use crate::dice::Dice;
use crate::node::Shape;
use crate::storm;

pub(crate) const STORM: &str = "storm";

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) shape: fn(&Dice) -> Shape,
    pub(crate) run: Script,
}

macro_rules! scenarios {
    ($($module:ident::$script:ident $(on $shape:expr)?,)*) => {
        pub(crate) const ALL: &[Scenario] = &[
            Scenario { name: STORM, shape: storm::shape, run: |cluster| Box::pin(storm::run(cluster)) },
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
    take_over::publishing_and_fetching_outlast_the_metadata_quorum,
    resending::publish_without_storage_is_an_error,
    resending::resend_after_two_bookies_return_is_stored_once,
    resending::five_unanswered_batches_get_their_first_offsets,
    resending::resending_all_through_a_take_over_stores_one_copy,
    resending::sequences_survive_through_checkpoints,
    healing::flipped_bit_is_repaired,
    healing::file_cut_short_is_repaired,
    healing::slow_bookie_slows_no_producer_and_catches_up,
    healing::full_bookie_restarts_serves_and_takes_writes_again on healing::SMALL_DISKS,
    healing::each_bookie_is_wiped_in_turn,
    healing::repair_ends_though_interrupted_twenty_times on healing::SLOW_REPAIR,
}

pub(crate) fn named(name: &str) -> Result<&'static Scenario, String> {
    ALL.iter()
        .find(|scenario| scenario.name == name)
        .ok_or_else(|| format!("no scenario is called {name:?}; see `list`"))
}
