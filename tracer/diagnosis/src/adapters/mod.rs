//! What each stack's keys, sizes and variables mean. The model and the rules ask here, and know
//! none of them. Their recording halves are the capture crate's `wire` and `framework`, and the
//! recorder's allow-lists.

mod accelerate;
mod file_store;
pub mod gloo;
pub mod jax;
pub mod launchers;
mod lightning;
pub mod mpi;
pub mod nccl;
mod paddle;
mod ray;
pub mod store;
mod terms;
pub mod torch;
pub mod torchrun;
mod unknown;

use ranksnoop_capture::Framework;

pub use self::terms::Terms;
use crate::model::{JobRef, Model, Process, ProcessRef, Socket};
use crate::waits::Wait;

/// Marks agents, ranks, meeting places and listeners, before launches are grouped into jobs.
pub(crate) fn recognise(model: &mut Model) {
    terms::recognise(model);
    torchrun::recognise_agents(model);
    store::recognise_dials(model);
    accelerate::recognise_taken_port(model);
    paddle::recognise_taken_port(model);
    lightning::number_ranks(model);
    jax::recognise(model);
    jax::recognise_crashed_hosts(model);
    mpi::recognise(model);
    gloo::recognise_listeners_of_pairs(model);
    file_store::recognise(model);
    ray::recognise(model);
    unknown::recognise_dials(model);
}

/// The waits in which a process holds the job up until more of its members have come.
pub(crate) fn waits_for_members(model: &Model, job: JobRef, present: &[ProcessRef]) -> Vec<Wait> {
    let of_host = |key: &ProcessRef| match model[*key].is_agent {
        true if model[job].ranks.is_empty() => torchrun::wait_for_nodes(model, job, *key)
            .or_else(|| paddle::wait_for_nodes(model, job, *key)),
        true => None,
        false => store::wait_for_clients(model, job, *key)
            .or_else(|| jax::wait_for_processes(model, job, *key)),
    };
    let unhosted = [mpi::wait_in_init(model, job), file_store::wait_for_ranks(model, job)];
    present.iter().filter_map(of_host).chain(unhosted.into_iter().flatten()).collect()
}

/// How to record a job whose ranks its own stack starts out of the recorder's sight.
pub(crate) fn how_to_see_ranks(model: &Model, job: JobRef) -> Option<&'static str> {
    let mut processes = model[job].processes.iter().map(|key| &model[*key].facts);
    let hands_off = processes.clone().any(|facts| ranksnoop_capture::hands_off(&facts.name));
    let is_mpirun = |name: &str| {
        ["mpirun", "mpiexec", "orterun", "prterun"].iter().any(|own| name.starts_with(own))
    };
    if ray::has_ranks_elsewhere(model, job) {
        Some(
            "Ray's ranks are children of each node's raylet, and not of this command. Start each node as `ranksnoop run -- ray start --block ...` and wrap the program too, or use `ranksnoop attach --all` on nodes that are running",
        )
    } else if hands_off && processes.any(|facts| facts.launcher() == Some(Framework::DeepSpeed)) {
        Some(
            "the ranks that DeepSpeed starts on other nodes are not traced. Have it wrap each: deepspeed --no_python --no_local_rank ranksnoop run --dir DIR -- python train.py",
        )
    } else if hands_off
        && model[job].launches.iter().any(|launch| is_mpirun(&model[*launch].program))
    {
        Some(
            "the ranks that MPI starts on other nodes are not traced. Have it wrap each: mpirun ... ranksnoop run --dir DIR -- COMMAND",
        )
    } else {
        None
    }
}

/// Whether nothing but its rank and the world size ties it to the rest of its job.
pub(crate) fn meets_unseen(model: &Model, key: ProcessRef) -> bool {
    let is_mpichs = model[key].facts.variable("PMI_RANK").is_some() && !model[key].has_torch();
    is_mpichs || file_store::meets_in_file(model, key)
}

/// Whether it starts a node of a service, which meets at that service's head and at no store.
pub(crate) fn joins_service(process: &Process) -> bool {
    process.facts.launcher() == Some(Framework::Ray)
}

pub(crate) fn is_meeting_for(model: &Model, meeting: &Socket, process: &Process) -> bool {
    meeting.owner.is_some_and(|host| ray::head(model, host).is_some()) == joins_service(process)
}

/// A socket on the port of a store, coordinator or head that is open to more members.
pub(crate) fn open_meeting(model: &Model, host: ProcessRef) -> Option<&Socket> {
    let counting = store::count(model, host).filter(|count| count.is_polling);
    (counting.map(|count| count.socket))
        .or_else(|| jax::registrations(model, host)?.pop())
        .or_else(|| ray::head(model, host))
}
