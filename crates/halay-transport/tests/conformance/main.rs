//! The suite that every transport passes. To join it, add a function that makes two connected
//! ends to `pairs.rs`, and a line here.

mod collectives;
mod pairs;

macro_rules! conform {
    ($transport:ident) => {
        mod $transport {
            #[test]
            fn every_rule_of_a_stream() {
                for check in halay_transport::conformance::CHECKS {
                    check(&crate::pairs::$transport);
                }
            }

            conform!($transport:
                every_algorithm_sums_every_length,
                fusion_and_chunking_leave_the_bits_alone,
                broadcasts_reach_everyone,
                ranks_whose_schedules_never_meet_still_notice
            );
        }
    };
    ($transport:ident: $($case:ident),*) => {
        $(#[test]
        fn $case() {
            crate::collectives::$case(&crate::pairs::$transport);
        })*
    };
}

conform!(shm);
conform!(tcp);
conform!(striped);
conform!(striped_with_threads);
conform!(mixed);
conform!(stingy);
