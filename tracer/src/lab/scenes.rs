//! The demo's faults. Each is planted for real and recorded by `ranksnoop run`.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;

use super::actors::relay;
use super::network::{Background, Host, Network};
use crate::capture;
use crate::report::Report;

/// Far longer than any scene takes, even under emulation.
const DEADLINE: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, ValueEnum)]
pub enum Fault {
    #[value(alias = "antivirus")]
    EarlyMessageLost,
    #[value(alias = "loopback")]
    LoopbackAdvertised,
    PortInUse,
    PortRace,
    PortShared,
}

pub struct Scene {
    pub code: &'static str,
    pub story: &'static str,
    hosts: u8,
    plant: fn(&mut Stage) -> Result<()>,
}

impl Fault {
    pub fn scene(self) -> Scene {
        let (code, story, hosts, plant): (_, _, _, fn(&mut Stage) -> _) = match self {
            Self::EarlyMessageLost => (
                "early-message-lost",
                "An antivirus redirects outgoing TCP to its scanner, which drops what a client sent before closing.",
                1,
                |stage| {
                    stage.bystander(0, "scand", &["relay", "lose"])?;
                    stage.network.hosts[0].redirect_to(relay::PORT)?;
                    stage.job(0, &[], &["nccl-rank", "0", "1", "127.0.0.1:29400"])
                },
            ),
            Self::LoopbackAdvertised => (
                "loopback-advertised",
                "Two hosts, and node1 has its own name on 127.0.1.1 in /etc/hosts, as Debian and Ubuntu set it.",
                2,
                |stage| {
                    stage.network.hosts[1].set_hosts_file("127.0.1.1 node1\n")?;
                    let master = format!("{}:29500", stage.network.hosts[0].ip);
                    stage.job(0, &[], &["gloo-rank", "0", &master])?;
                    stage.job(1, &[], &["gloo-rank", "1", &master])
                },
            ),
            Self::PortInUse => {
                ("port-in-use", "Yesterday's run still listens on the master port.", 1, |stage| {
                    stage.bystander(0, "old-run", &["listen", "0.0.0.0:29500"])?;
                    stage.job(
                        0,
                        &[("MASTER_PORT", "29500")],
                        &["gloo-rank", "0", "127.0.0.1:29500"],
                    )
                })
            }
            Self::PortRace => (
                "port-race",
                "The job finds a free port and closes it. An outgoing connection takes it before the real bind.",
                1,
                |stage| {
                    stage.bystander(0, "metrics", &["listen", "127.0.0.1:9100"])?;
                    stage.network.hosts[0]
                        .sh("echo 40000 40000 > /proc/sys/net/ipv4/ip_local_port_range")?;
                    stage.job(0, &[], &["pick-then-bind", "127.0.0.1:9100"])
                },
            ),
            Self::PortShared => (
                "port-shared",
                "Two jobs are given the same NCCL_COMM_ID, and both binds succeed.",
                1,
                |stage| {
                    stage.bystander(0, "other-job", &["listen", "127.0.0.1:29400"])?;
                    stage.job(
                        0,
                        &[("NCCL_COMM_ID", "127.0.0.1:29400")],
                        &["nccl-rank", "0", "2", "127.0.0.1:29400"],
                    )
                },
            ),
        };
        Scene { code, story, hosts, plant }
    }
}

impl Scene {
    /// The report once the fault has been announced and the job stopped.
    pub fn play(&self) -> Result<Report> {
        let interrupted = crate::session::signals::interruption()?;
        let mut stage =
            Stage { jobs: Vec::new(), bystanders: Vec::new(), network: Network::new(self.hosts)? };
        (self.plant)(&mut stage)?;
        let started = Instant::now();
        while !stage.is_over()? && started.elapsed() < DEADLINE {
            std::thread::sleep(Duration::from_millis(100));
            ensure!(!interrupted(), "interrupted");
        }
        stage.stop_jobs();
        Ok(Report::of(&capture::load(&[stage.captures()])?.captures))
    }
}

struct Stage {
    jobs: Vec<Background>,
    bystanders: Vec<Background>,
    network: Network,
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.stop_jobs();
    }
}

impl Stage {
    fn captures(&self) -> PathBuf {
        self.network.dir().join("captures")
    }

    fn log(&self) -> PathBuf {
        self.network.dir().join("log")
    }

    /// This program under another name, so that findings read as they would in real life.
    fn costume(&self, name: &str) -> Result<PathBuf> {
        let path = self.network.dir().join(name);
        let program = std::env::current_exe()?;
        if !path.exists() && fs::hard_link(&program, &path).is_err() {
            std::os::unix::fs::symlink(program, &path)?;
        }
        Ok(path)
    }

    fn host(&self, index: usize) -> &Host {
        &self.network.hosts[index]
    }

    fn bystander(&mut self, host: usize, name: &str, role: &[&str]) -> Result<()> {
        let mut command = self.host(host).command(self.costume(name)?);
        self.bystanders.push(Background::when_ready(command.args(["internal", "act"]).args(role))?);
        Ok(())
    }

    fn job(&mut self, host: usize, variables: &[(&str, &str)], role: &[&str]) -> Result<()> {
        let mut command: Command = self.host(host).command(std::env::current_exe()?);
        command
            .env_clear()
            .envs(variables.iter().copied())
            .arg("run")
            .arg("--dir")
            .arg(self.captures());
        command.arg("--").arg(self.costume("train")?).args(["internal", "act"]).args(role);
        let log = fs::File::options().create(true).append(true).open(self.log())?;
        self.jobs.push(Background(
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn()?,
        ));
        Ok(())
    }

    /// Whether every job has ended or has been told what is wrong with it.
    fn is_over(&mut self) -> Result<bool> {
        let log = fs::read_to_string(self.log())?;
        for job in &mut self.jobs {
            if job
                .0
                .try_wait()?
                .is_some_and(|status| status.code() == Some(crate::failure::INTERNAL.into()))
            {
                bail!(
                    "{}",
                    log.lines().next().unwrap_or_default().trim_start_matches("ranksnoop: error: ")
                );
            }
        }
        let ended = self.jobs.iter_mut().filter_map(|job| job.0.try_wait().ok().flatten()).count();
        Ok(ended == self.jobs.len() || log.contains("\n  fix:"))
    }

    fn stop_jobs(&mut self) {
        for mut job in self.jobs.drain(..) {
            if matches!(job.0.try_wait(), Ok(None)) {
                let _ = nix::sys::signal::kill(
                    nix::unistd::Pid::from_raw(job.0.id() as i32),
                    nix::sys::signal::SIGTERM,
                );
                let _ = job.0.wait();
            }
        }
    }
}
