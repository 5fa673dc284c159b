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
                two_ranks_reduce_ragged_batches,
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

#[test]
fn shared_memory_keeps_its_order_through_any_mix_of_sends_and_answers() {
    let (near, far) = pairs::shm();
    let (mut ends, mut sent, mut read) = ([near, far], [0u32; 2], [0u32; 2]);
    let mut random = fastrand::Rng::with_seed(1);
    // Enough to pass the point at which the shuttles pause for the ring.
    while read.iter().any(|&count| count < 140_000) {
        let side = random.usize(0..2);
        let mut number = sent[side].to_le_bytes();
        if random.u8(0..5) < 2 {
            sent[side] += ends[side].send(&[std::io::IoSlice::new(&number)]).unwrap() as u32 / 4;
        } else if ends[side].receive(&mut number).unwrap() > 0 {
            assert_eq!(u32::from_le_bytes(number), read[side]);
            read[side] += 1;
        } else {
            assert_eq!(read[side], sent[1 - side], "a message is lost");
        }
    }
}

conform!(shm);
conform!(tcp);
conform!(striped);
conform!(striped_with_threads);
conform!(mixed);
conform!(stingy);
