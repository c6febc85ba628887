//! Open MPI and MPICH. `MPI_Init` opens a rank's listeners, and returns once every rank has done so.
//! Their addresses pass through the launcher, and are not decoded.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ranksnoop_capture::{Framework, Interface, Prefix, ThreadState};

use crate::model::{JobRef, Library, Model, Moment, Process, ProcessRef, Protocol, Socket};
use crate::waits::{Holder, On, Wait};

/// Open MPI's own transport takes the first free port from here.
const FIRST_PORT: u16 = 1024;
const MOST_RANKS_A_HOST: u16 = 1024;

impl Process {
    /// MPICH's launcher sends every rank SIGKILL as soon as one gives up. Slurm's PMI asks first.
    pub(crate) fn is_killed_for_any_failure(&self) -> bool {
        self.exit.is_some_and(|(_, status)| status.is_sigkill())
            && self.facts.variable("PMI_RANK").is_some()
            && self.facts.variable("SLURM_STEP_ID").is_none()
    }

    pub(crate) fn is_started_by_mpi(&self) -> bool {
        ["OMPI_COMM_WORLD_RANK", "PMI_RANK"].iter().any(|name| self.facts.variable(name).is_some())
    }
}

/// As a rank starts, hwloc looks for GPUs behind the first ten X displays.
pub fn is_look_for_displays(process: &Process, target: SocketAddr) -> bool {
    process.is_started_by_mpi()
        && target.ip().is_loopback()
        && (6000..6010).contains(&target.port())
}

fn first_port(process: &Process) -> u16 {
    let setting = process.facts.variable("OMPI_MCA_btl_tcp_port_min_v4");
    setting.and_then(|port| port.parse().ok()).unwrap_or(FIRST_PORT)
}

/// Whether Open MPI's `btl_tcp_if_include`, of names and subnets, allows an interface.
pub fn selects(setting: &str, interface: &Interface) -> bool {
    let allows = |entry: &str| match entry
        .split_once('/')
        .map(|(address, length)| (address.parse(), length.parse()))
    {
        Some((Ok(address), Ok(length))) => {
            interface.addresses.iter().any(|own| Prefix { address, length }.contains(own.address))
        }
        _ => entry == interface.name,
    };
    setting.is_empty() || setting.split(',').any(allows)
}

/// PyTorch may link MPI and never start it, so it takes more than the library to know one.
fn is_its_listener(process: &Process, socket: &Socket) -> bool {
    let by_open_mpi = process.facts.has(Framework::OpenMpi)
        && !socket.any_port
        && socket.local.ip().is_unspecified()
        && socket
            .local
            .port()
            .checked_sub(first_port(process))
            .is_some_and(|place| place < MOST_RANKS_A_HOST);
    // UCX and libfabric listen on each address apart, as Gloo and NCCL do on one.
    let died_unseen =
        process.is_started_by_mpi() && process.facts.libraries.is_none() && process.exit.is_some();
    let by_fabric = (died_unseen
        || matches!(process.framework, Some(Framework::OpenMpi | Framework::Mpich)))
        && socket.any_port
        && !socket.local.ip().is_unspecified()
        && !socket.listens_like_nccl();
    socket.listening.is_some()
        && (by_open_mpi || by_fabric)
        && !process.is_told_to_meet_at(socket.local.port())
}

pub(super) fn recognise(model: &mut Model) {
    for key in model
        .process_refs()
        .filter(|key| model[*key].facts.launcher_rank().is_some())
        .collect::<Vec<_>>()
    {
        let process = &model[key];
        let is_a_stores = |listener: &Socket| {
            model
                .on_port(listener.host, listener.local.port())
                .any(|one| one.protocol == Protocol::Store)
        };
        let listeners =
            model.sockets_of(key).filter(|one| is_its_listener(process, one) && !is_a_stores(one));
        let listeners = Vec::from_iter(listeners.map(|one| one.key));
        if listeners.is_empty()
            && process.is_started_by_mpi()
            && model.sockets_of(key).any(|one| is_denied(process, one))
        {
            model[key].store_port = Some(first_port(process));
        }
        listeners.into_iter().for_each(|listener| model[listener].serves = Some(Library::Mpi));
    }
}

fn is_denied(process: &Process, socket: &Socket) -> bool {
    socket.refusal.is_some_and(|one| one.address.port() == first_port(process))
}

impl Model {
    /// When it was seen to have called `MPI_Init`. MPICH opens no socket until every rank has, and
    /// reads its launcher's descriptor meanwhile.
    pub(crate) fn entered_mpi(&self, key: ProcessRef) -> Option<Moment> {
        let listener = self.sockets_of(key).find(|one| {
            one.serves == Some(Library::Mpi)
                || self[key].is_started_by_mpi() && is_denied(&self[key], one)
        });
        let reading =
            self[key].stacks.iter().find(|one| one.stack.state == ThreadState::OnLauncher);
        listener.map(|socket| socket.opened).or(reading.map(|reading| reading.since))
    }
}

/// Only a captured rank can be seen not to have called it.
pub(super) fn wait_in_init(model: &Model, job: JobRef) -> Option<Wait> {
    let mut waiters = model.final_ranks(job);
    waiters.retain(|rank| model.entered_mpi(*rank).is_some());
    let since = waiters.iter().filter_map(|rank| model.entered_mpi(*rank)).max()?;
    let may_have_come = |key: &&ProcessRef| {
        let process = &model[**key];
        process.undecoded
            || model[process.host].has_gap_since(process.started)
            || model.entered_mpi(**key).is_some()
            || model.sockets_of(**key).any(|one| one.listening.is_some())
    };
    let started = model[job].processes.iter().filter(|key| model[**key].is_started_by_mpi());
    let (came, others): (Vec<_>, Vec<_>) = started.partition(may_have_come);
    let rank_of = |key: &ProcessRef| Some(model[*key].facts.launcher_rank()?.0);
    let [came, others] =
        [came, others].map(|keys| BTreeSet::from_iter(keys.into_iter().filter_map(rank_of)));
    let has_listener = |rank: &ProcessRef| model.sockets_of(*rank).any(|one| one.serves.is_some());
    let call =
        if waiters.iter().all(has_listener) { "MPI_Init" } else { "MPI_Init or MPI_Finalize" };
    let (on, absent) = (On::SetUp(call), &others - &came);
    let has_passed = waiters.iter().any(|rank| model[*rank].is_connected());
    (!absent.is_empty() && !has_passed).then_some(Wait {
        job,
        on,
        waiters,
        socket: None,
        since,
        holder: Holder::Ranks(absent),
    })
}
