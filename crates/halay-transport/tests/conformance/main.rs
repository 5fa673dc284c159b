//! The suite that every transport passes. To join it, add a function that makes two connected
//! ends to `pairs.rs`, and a line here.

mod collectives;
mod pairs;

use halay_transport::conformance as stream;

macro_rules! conform {
    ($transport:ident) => {
        mod $transport {
            conform!($transport, stream:
                bytes_arrive_in_order_both_ways,
                a_large_send_in_many_parts_arrives_whole,
                an_empty_link_lends_nothing,
                a_link_holds_128_bytes_and_then_fills,
                arriving_bytes_wake_a_sleeper,
                freed_room_wakes_a_sleeper,
                a_closed_link_gives_its_last_bytes_and_then_fails,
                sending_to_a_closed_link_fails
            );
            conform!($transport, collectives:
                every_algorithm_sums_every_length,
                fusion_and_chunking_leave_the_bits_alone,
                broadcasts_reach_everyone,
                ranks_whose_schedules_never_meet_still_notice
            );
        }
    };
    ($transport:ident, $group:ident: $($case:ident),*) => {
        $(#[test]
        fn $case() {
            crate::$group::$case(&crate::pairs::$transport);
        })*
    };
}

conform!(shm);
conform!(tcp);
conform!(striped);
conform!(striped_with_threads);
conform!(mixed);
conform!(stingy);
