//! Jobs on PyTorch's NCCL backend: the real one on the stub of CUDA, or a quick imitation of it.

use std::path::PathBuf;

use super::{Lab, MASTER, PYTHON, Program, Running, in_tests, torch};

pub enum Backend {
    /// Over this libnccl.
    Imitation(PathBuf),
    PyTorch,
}

impl Backend {
    pub fn imitation(version: &str) -> Self {
        Self::Imitation(super::nccl_library(version))
    }

    /// One rank, which takes the `steps` of tests/programs/nccl_backend.py.
    pub fn rank(&self, lab: &Lab, steps: &str) -> Program {
        let script = in_tests("programs/nccl_backend.py");
        let steps = Vec::from_iter(steps.split_whitespace());
        let Self::Imitation(library) = self else {
            let pytorch = Program::with_torch_nccl(lab, &[&["-u", &script], &steps[..]].concat());
            return pytorch.under(&["env", "-u", "NCCL_DOUBLE"]);
        };
        Program::new(&[PYTHON, "-u", &script]).args(&steps).with_nccl(library, 0)
    }

    /// One node's torchrun, of a job with as many nodes as the lab has hosts.
    pub fn node(&self, lab: &Lab, node: usize, ranks_a_node: usize, steps: &str) -> Program {
        let nodes = lab.network.hosts.len();
        let options = format!(
            "--nnodes {nodes} --node-rank {node} --nproc-per-node {ranks_a_node} --master-addr {MASTER} --no-python"
        );
        let torchrun = torch("torchrun");
        self.rank(lab, steps)
            .under(&Vec::from_iter([&*torchrun].into_iter().chain(options.split(' '))))
    }

    pub fn start(&self, lab: &Lab, ranks_a_node: usize, steps: &str) -> Vec<Running> {
        lab.run_each(|node| self.node(lab, node, ranks_a_node, steps))
    }
}
