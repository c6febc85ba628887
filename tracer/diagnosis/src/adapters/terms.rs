//! Which stack started a process, and that stack's own words for what a fix must change.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ranksnoop_capture::{Framework, ProcessFacts};

use crate::model::{JobRef, Library, Model, ProcessRef};
use crate::rules::words::shell_word;

pub struct Terms {
    pub launcher: &'static str,
    pub node: &'static str,
    /// What is given the meeting's address.
    pub caller: &'static str,
    /// Where the members meet.
    pub meeting: &'static str,
    /// Who hosts that.
    pub head: &'static str,
    /// What says how many members there are.
    pub size: &'static str,
    /// How to tell a launcher that its node hosts the meeting.
    pub first_node: &'static str,
    /// Settings, with `ADDRESS` and `PORT` to fill in.
    address: &'static str,
    port: &'static str,
    /// Those that it listens on outside the ephemeral range.
    pub fixed_ports: &'static [RangeInclusive<u16>],
}

const BY_HAND: Terms = Terms {
    launcher: "the launcher",
    node: "node",
    caller: "rank",
    meeting: "store",
    head: "rank 0",
    size: "the world size",
    first_node: "rank 0",
    address: "MASTER_ADDR=ADDRESS",
    port: "MASTER_PORT=PORT",
    fixed_ports: &[],
};
/// Every release takes underscores, and only later ones take hyphens.
const TORCHRUN: Terms = Terms {
    launcher: "torchrun",
    size: "--nnodes",
    first_node: "--rdzv-conf is_host=1 with the c10d backend, or --node-rank 0 with the static one",
    address: "--master_addr=ADDRESS",
    port: "--master_port=PORT",
    ..BY_HAND
};
const ENDPOINT: &str = "--rdzv_endpoint=ADDRESS:PORT";
const TORCHRUN_BY_ENDPOINT: Terms = Terms { address: ENDPOINT, port: ENDPOINT, ..TORCHRUN };
const ACCELERATE: Terms = Terms {
    launcher: "Accelerate",
    node: "machine",
    caller: "machine",
    head: "machine 0",
    size: "--num_machines",
    first_node: "--machine_rank 0",
    address: "--main_process_ip=ADDRESS",
    port: "--main_process_port=PORT",
    ..BY_HAND
};
const LIGHTNING: Terms = Terms {
    launcher: "Lightning",
    caller: "node",
    head: "the node with NODE_RANK 0",
    size: "the Trainer's num_nodes and devices",
    ..BY_HAND
};
const DEEPSPEED: Terms = Terms {
    launcher: "DeepSpeed",
    caller: "node",
    head: "the first node of the hostfile",
    size: "the hostfile or --num_nodes",
    ..TORCHRUN
};
const COORDINATOR: &str = r#"coordinator_address="ADDRESS:PORT" in jax.distributed.initialize"#;
const JAX: Terms = Terms {
    caller: "process",
    meeting: "coordinator",
    head: "process 0",
    size: "num_processes",
    address: COORDINATOR,
    port: COORDINATOR,
    ..BY_HAND
};
const PADDLE: Terms = Terms {
    launcher: "paddle.distributed.launch",
    caller: "node",
    head: "a node",
    size: "--nnodes",
    first_node: "a --master whose address is the one that the node's own name leads to",
    address: "--master=ADDRESS:PORT",
    port: "--master=ADDRESS:PORT",
    fixed_ports: &[35100..=64000],
    ..BY_HAND
};
const PADDLE_BY_HAND: Terms = Terms {
    size: "PADDLE_TRAINERS_NUM",
    address: "PADDLE_MASTER=ADDRESS:PORT",
    port: "PADDLE_MASTER=ADDRESS:PORT",
    ..BY_HAND
};
/// Each rank takes the first free port from 1024.
const OPEN_MPI: Terms = Terms {
    launcher: "mpirun",
    size: "-np",
    port: "OMPI_MCA_btl_tcp_port_min_v4=PORT",
    fixed_ports: &[1024..=2047],
    ..BY_HAND
};
const MPICH: Terms = Terms { launcher: "mpiexec", size: "-n", ..BY_HAND };
/// Its client server, and then its workers.
const RAY: Terms = Terms {
    launcher: "Ray",
    caller: "node",
    meeting: "head",
    head: "`ray start --head`",
    size: "num_workers",
    address: "--address=ADDRESS:PORT",
    port: "--port=PORT for the head, and that port in each --address",
    fixed_ports: &[10001..=19999],
    ..BY_HAND
};

/// Its ranks meet as PyTorch's do.
const RAY_WORKER: Terms = Terms { size: RAY.size, fixed_ports: RAY.fixed_ports, ..BY_HAND };

impl Terms {
    /// Whether the address and the port are given together.
    pub fn has_one_setting(&self) -> bool {
        self.address.contains(":PORT")
    }
}

fn by_own_signs(facts: &ProcessFacts) -> Option<Framework> {
    let has = |name| facts.variable(name).is_some();
    let has_torch = facts.libraries.as_ref().is_some_and(|libraries| libraries.torch);
    let without_torch = [Framework::Jax, Framework::Paddle, Framework::OpenMpi, Framework::Mpich];
    match () {
        () if facts.has(Framework::Ray) && !has("RANK") => Some(Framework::Ray),
        () if has("TORCHELASTIC_RESTART_COUNT") => Some(Framework::Torchrun),
        () if has("CROSS_RANK") => Some(Framework::DeepSpeed),
        () if has("NODE_RANK") && !has("RANK") && has_torch => Some(Framework::Lightning),
        () => without_torch.into_iter().find(|framework| !has_torch && facts.has(*framework)),
    }
}

pub(super) fn recognise(model: &mut Model) {
    for key in model.process_refs() {
        let launcher = model.lineage(key).find_map(|one| model[one].facts.launcher());
        model[key].framework = launcher.or_else(|| by_own_signs(&model[key].facts));
    }
}

impl Model {
    pub fn terms(&self, process: ProcessRef) -> &'static Terms {
        let lineage = || self.lineage(process).map(|one| &self[one]);
        let agent = lineage().find(|one| one.is_agent);
        match self[process].framework.or(agent.map(|_| Framework::Torchrun)) {
            Some(Framework::Torchrun) => {
                match agent.is_some_and(|one| one.facts.flags.contains_key("rdzv-endpoint")) {
                    true => &TORCHRUN_BY_ENDPOINT,
                    false => &TORCHRUN,
                }
            }
            Some(Framework::Accelerate) => &ACCELERATE,
            Some(Framework::Lightning) => &LIGHTNING,
            Some(Framework::DeepSpeed) => &DEEPSPEED,
            Some(Framework::Jax) => &JAX,
            Some(Framework::OpenMpi) => &OPEN_MPI,
            Some(Framework::Mpich) => &MPICH,
            Some(Framework::Paddle) if agent.is_some() => &PADDLE,
            Some(Framework::Paddle) => &PADDLE_BY_HAND,
            Some(Framework::Ray) if self[process].is_borrowed => &RAY_WORKER,
            Some(Framework::Ray) => &RAY,
            Some(Framework::Unknown) | None => &BY_HAND,
        }
    }

    /// Those of its first rank, or else of its first process that has a stack.
    pub fn terms_of_job(&self, job: JobRef) -> &'static Terms {
        let mut processes = self[job].ranks.iter().chain(&self[job].processes);
        let known = processes.find(|key| self[**key].framework.is_some() || self[**key].is_agent);
        known.map_or(&BY_HAND, |key| self.terms(*key))
    }

    /// The host and port at which the process, or the launcher that started it, was told to meet.
    fn told_place(&self, process: ProcessRef) -> Option<(&str, u16)> {
        let mut launchers = self.lineage(process).filter(|one| self[*one].is_agent);
        launchers
            .next()
            .into_iter()
            .chain([process])
            .find_map(|one| self[one].facts.meeting_place())
    }

    /// How to have the process meet the others at `address`. A launcher's own port stays as it is.
    pub fn address_setting(&self, process: ProcessRef, ip: IpAddr, port: Option<u16>) -> String {
        let told = self.told_place(process).map(|(_, port)| port).or(self[process].store_port);
        let port = port.or(told).map_or("PORT".into(), |port| port.to_string());
        let setting = self.terms(process).address;
        let bracketed = SocketAddr::new(ip, 0).to_string();
        let host = if setting.contains(":PORT") {
            &bracketed[..bracketed.len() - 2]
        } else {
            &ip.to_string()
        };
        setting.replace("ADDRESS", host).replace(":PORT", &format!(":{port}"))
    }

    /// How to move the meeting that the process hosts to `port`.
    pub fn port_setting(&self, process: ProcessRef, port: u16) -> String {
        let told = self.told_place(process).map(|(host, _)| shell_word(host));
        let own = self[self[process].host].addresses().find(|ip| ip.is_ipv4() && !ip.is_loopback());
        let host = told.or(own.map(|ip| ip.to_string())).unwrap_or("ADDRESS".into());
        let setting = self.terms(process).port;
        let with_port =
            setting.replace("=PORT", &format!("={port}")).replace(":PORT", &format!(":{port}"));
        with_port.replace("ADDRESS", &host)
    }

    /// How a job that has no variable for it tells a library its interface. `host` is the name of the
    /// interface's host, and `ip` its address.
    pub fn interface_setting(
        &self,
        job: JobRef,
        library: Option<Library>,
        interface: &str,
        host: &str,
        ip: &str,
    ) -> Option<String> {
        let has =
            |name| self[job].processes.iter().any(|key| self[*key].facts.variable(name).is_some());
        let is_jax =
            self[job].processes.iter().any(|key| self[*key].framework == Some(Framework::Jax));
        let Some(library) = library else {
            return Some(format!(
                "have the job give out {ip}, the address of {interface}, by its own setting or by mapping {host} to it in /etc/hosts"
            ));
        };
        match library {
            Library::Mpi if has("OMPI_COMM_WORLD_RANK") => {
                // Naming an interface to UCX would take it off RDMA, so that is for a job that uses its TCP.
                let by_ucx =
                    self.sockets_of_job(job).any(|one| one.serves == Some(library) && one.any_port);
                let ucx =
                    if by_ucx { format!(" -x UCX_NET_DEVICES={interface}") } else { String::new() };
                Some(format!(
                    "have Open MPI use {interface} alone, by giving mpirun `--mca btl_tcp_if_include {interface}{ucx}`"
                ))
            }
            Library::Mpi => Some(format!(
                "have MPICH use {interface} alone, by giving mpiexec `-genv UCX_NET_DEVICES {interface} -genv FI_TCP_IFACE {interface}`"
            )),
            Library::Gloo if is_jax => Some(format!(
                "make `{ip} {host}` the only line for that name in /etc/hosts, since JAX's Gloo has no setting for its interface"
            )),
            Library::Gloo | Library::Nccl => None,
        }
    }
}
