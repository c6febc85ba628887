//! Test hosts, the programs that run on them, and what ranksnoop said about it.

pub mod browser;
pub mod cluster;
pub mod guest;
#[path = "../../../tracer/src/lab/network.rs"]
pub mod network;
mod outcome;
mod running;
mod scores;
pub mod steering;
mod steps;
pub mod stored;
pub mod terminal;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use self::network::{Background, Host, Network};
pub use self::outcome::Outcome;
pub use self::running::Running;
pub use self::steps::{all_succeed, stop_all};

pub const RANKSNOOP: &str = env!("CARGO_BIN_EXE_ranksnoop");
pub const PYTHON: &str = "/usr/bin/python3";
pub const MASTER: &str = "192.168.77.1";
/// Only a test that is already failing waits this long.
const PATIENCE: Duration = Duration::from_secs(180);

/// The paths in a variable that `cargo xtask test` sets.
pub fn provided(name: &str) -> Vec<PathBuf> {
    let value =
        env::var_os(name).unwrap_or_else(|| panic!("{name} is not set; run `cargo xtask test`"));
    env::split_paths(&value).collect()
}

pub fn torch(program: &str) -> String {
    format!("{}/bin/{program}", provided("RANKSNOOP_TEST_TORCH")[0].display())
}

/// Each real libnccl to test with.
pub fn nccl_libraries() -> Vec<PathBuf> {
    provided("RANKSNOOP_TEST_NCCL")
}

pub fn nccl_library(version: &str) -> PathBuf {
    nccl_libraries().into_iter().find(|path| path.to_string_lossy().contains(version)).unwrap()
}

pub fn in_tests(path: &str) -> String {
    format!("{}/../tests/{path}", env!("CARGO_MANIFEST_DIR"))
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool, context: impl Fn() -> String) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}\n{}", context());
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// A command line with its environment, not yet on any host.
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

pub struct Lab {
    pub network: Network,
}

impl std::ops::Index<usize> for Lab {
    type Output = Host;
    fn index(&self, index: usize) -> &Host {
        &self.network.hosts[index]
    }
}

/// With `RANKSNOOP_TEST_KEEP` naming a folder, each test's captures are copied there.
impl Drop for Lab {
    fn drop(&mut self) {
        if let Some(keep) = env::var_os("RANKSNOOP_TEST_KEEP") {
            let folder = Path::new(&keep).join(std::thread::current().name().unwrap());
            std::fs::create_dir_all(&folder).unwrap();
            Command::new("cp")
                .arg("-r")
                .arg(self.network.dir().join("captures/."))
                .arg(folder)
                .output()
                .unwrap();
        }
    }
}

impl Lab {
    pub fn new(hosts: u8) -> Self {
        Self { network: Network::new(hosts).unwrap() }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.network.dir().display())
    }

    pub fn sh(&self, host: usize, script: &str) -> String {
        self[host].sh(script).unwrap()
    }

    /// One rank of real NCCL. Ranks with the same `job` share a unique id.
    pub fn nccl(&self, library: &Path, job: &str, rank: usize, world_size: usize) -> Program {
        std::fs::create_dir_all(self.path(job)).unwrap();
        let arguments = [rank.to_string(), world_size.to_string(), self.path(job)];
        let program = Program::new(&[PYTHON, "-u", &in_tests("programs/nccl_rank.py")]);
        program.args(&arguments.each_ref().map(String::as_str)).with_nccl(library, rank)
    }

    pub fn command(&self, host: usize, program: &Program) -> Command {
        let mut command = self[host].command(&program.arguments[0]);
        command
            .args(&program.arguments[1..])
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command.env("OMP_NUM_THREADS", "1").env("TMPDIR", self.network.dir());
        command.envs(program.variables.iter().cloned());
        command
    }

    /// Starts a program as it is.
    pub fn spawn(&self, host: usize, program: Program) -> Running {
        Running::start(self.command(host, &program), self.network.dir())
    }

    /// Starts a program under `ranksnoop run`.
    pub fn run(&self, host: usize, program: Program) -> Running {
        self.spawn(host, program.under(&[RANKSNOOP, "run", "--dir", &self.path("captures"), "--"]))
    }

    /// Starts an outsider, and waits for its first line of output.
    pub fn outsider(&self, host: usize, program: Program) -> Background {
        Background::when_ready(&mut self.command(host, &program)).unwrap()
    }

    /// Starts the lab's relay, under the name `scand`.
    pub fn relay(&self, host: usize, arguments: &[&str]) -> Background {
        let scand = self.path("scand");
        if !Path::new(&scand).exists() {
            // Not `fs::copy`: another test's fork could hold the file open for writing.
            self.sh(host, &format!("cp {RANKSNOOP} {scand}"));
        }
        self.outsider(host, Program::new(&[&scand, "internal", "act", "relay"]).args(arguments))
    }

    /// The relay, behind an nftables redirect of all outgoing TCP.
    pub fn antivirus(&self, host: usize, flaw: &str) -> Background {
        self[host].redirect_to(15001).unwrap();
        self.relay(host, &[flaw])
    }

    /// The diagnosis of all hosts' captures.
    pub fn report(&self) -> Outcome {
        let folder = PathBuf::from(self.path("captures"));
        Outcome { scenario: Some(folder.clone()).into(), ..Outcome::of(&[folder]) }
    }

    pub fn captures_of(&self, host: usize) -> Vec<PathBuf> {
        let files =
            std::fs::read_dir(self.path("captures")).unwrap().map(|entry| entry.unwrap().path());
        let prefix = format!("{}-", self[host].name);
        files
            .filter(|file| file.file_name().unwrap().to_string_lossy().starts_with(&prefix))
            .collect()
    }

    pub fn capture_text(&self, host: usize) -> String {
        let file = std::fs::File::open(&self.captures_of(host)[0]).unwrap();
        let mut text = Vec::new();
        // A capture that is still being written may end in the middle of a frame.
        let _ = zstd::stream::copy_decode(file, &mut text);
        String::from_utf8_lossy(&text).into()
    }

    /// The diagnosis from one host alone.
    pub fn report_of(&self, host: usize) -> Outcome {
        Outcome::of(&self.captures_of(host))
    }

    pub fn forget_captures(&self) {
        std::fs::remove_dir_all(self.path("captures")).unwrap();
    }
}
