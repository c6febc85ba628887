//! Start-ups of PyTorch's NCCL backend, which makes each communicator at its first collective.
//!
//! Each case is written once. It runs here on an imitation of the backend, and in `rehearsal` on
//! the real one.

mod cases;
mod matrix;
mod rehearsal;

use crate::support::Backend;

macro_rules! on_the_imitation {
    ($($case:ident: $nccl:literal,)*) => {$(
        #[test]
        fn $case() {
            cases::$case(&Backend::imitation($nccl));
        }
    )*};
}

on_the_imitation! {
    a_healthy_job_with_subgroups_and_pairs: "2.32",
    a_rank_never_reaches_its_first_collective: "2.32",
    rank_0_never_makes_the_id: "2.21",
    a_rank_never_reaches_its_subgroup: "2.32",
    a_rank_is_killed_after_fetching_a_page: "2.32",
    every_rank_raises_the_same_error: "2.21",
    a_restarted_rank_reads_the_last_attempts_id: "2.21",
    an_interface_setting_matches_nothing_and_the_printed_fix_works: "2.32",
}
