//! A command line with its environment, not yet on any host.

use std::path::Path;

use super::{MASTER, PYTHON, RANKSNOOP, in_tests, torch};

#[derive(Clone, Default)]
pub struct Program {
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
}

impl Program {
    pub fn new(arguments: &[&str]) -> Self {
        Self::default().args(arguments)
    }

    pub fn python(code: &str) -> Self {
        Self::new(&[
            PYTHON,
            "-uc",
            &format!("import os, select, signal, socket, sys, time\n{code}"),
        ])
    }

    /// One PyTorch rank, started by hand.
    pub fn train(rank: usize, world_size: usize, steps: &[&str]) -> Self {
        let program = Self::new(&[&torch("python"), &in_tests("programs/train.py")]).args(steps);
        program
            .env("RANK", rank)
            .env("WORLD_SIZE", world_size)
            .env("MASTER_ADDR", MASTER)
            .env("MASTER_PORT", 29500)
    }

    pub fn torchrun(options: &str, steps: &[&str]) -> Self {
        let options: Vec<_> = options.split(' ').collect();
        Self::new(&[&torch("torchrun")])
            .args(&options)
            .args(&[&in_tests("programs/train.py")])
            .args(steps)
    }

    pub fn args(mut self, arguments: &[&str]) -> Self {
        self.arguments.extend(arguments.iter().map(|argument| argument.to_string()));
        self
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((name.into(), value.to_string()));
        self
    }

    pub fn words(&self) -> Vec<&str> {
        self.arguments.iter().map(String::as_str).collect()
    }

    /// This program as the last arguments of another.
    pub fn under(self, outer: &[&str]) -> Self {
        Self { arguments: [Self::new(outer).arguments, self.arguments].concat(), ..self }
    }

    /// With what real libnccl needs to run on the test double. `host_id` tells NCCL's hosts apart.
    pub fn with_nccl(self, library: &Path, host_id: usize) -> Self {
        let double = Path::new(RANKSNOOP).with_file_name("libnccl_double.so");
        let off = ["NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE", "NCCL_NVLS_ENABLE"];
        off.into_iter()
            .fold(self, |program, name| program.env(name, 0))
            .env("NCCL_DOUBLE", double.display())
            .env("NCCL_DOUBLE_REAL", library.display())
            .env("NCCL_TOPO_FILE", in_tests("programs/topology.xml"))
            .env("NCCL_HOSTID", format!("host{host_id}"))
            .env("NCCL_IB_DISABLE", 1)
            .env("NCCL_MAX_NCHANNELS", 2)
            .env("NCCL_DEBUG", "WARN")
    }
}

pub fn squatter(port: u16) -> Program {
    Program::python(&format!(
        "s = socket.create_server(('', {port})); print('ready'); time.sleep(3600)"
    ))
}
