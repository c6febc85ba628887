//! The cases on PyTorch's own NCCL backend, from its CUDA wheel.

use super::cases;
use crate::support::Backend;

macro_rules! on_pytorch {
    ($($case:ident,)*) => {$(
        #[test]
        fn $case() {
            cases::$case(&Backend::PyTorch);
        }
    )*};
}

on_pytorch! {
    a_healthy_job_with_subgroups_and_pairs,
    a_rank_never_reaches_its_first_collective,
    rank_0_never_makes_the_id,
    a_rank_never_reaches_its_subgroup,
    a_rank_is_killed_after_fetching_a_page,
    every_rank_raises_the_same_error,
    a_restarted_rank_reads_the_last_attempts_id,
    an_interface_setting_matches_nothing_and_the_printed_fix_works,
    a_rank_of_one_of_several_roots_is_missing,
    ranks_that_only_slurm_or_mpi_numbers,
}
