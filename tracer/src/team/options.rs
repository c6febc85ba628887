//! A process's placement, from its options and its launcher's variables.

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::Placement;
use ranksnoop_capture::{LAUNCHERS, host_and_port};

const DEFAULT_PORT: u16 = 29500;

#[derive(Args, Default)]
#[command(
    next_help_heading = "Across hosts (torchrun's, Slurm's and MPI's variables are the defaults)"
)]
pub struct RankOptions {
    /// This process's rank
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// The number of ranks on all hosts
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65536))]
    pub world_size: Option<u32>,
    /// Rank 0's address; the port is 29500 by default
    #[arg(long, value_name = "HOST[:PORT]")]
    master: Option<String>,
    /// This process's number on its host, which picks its GPU
    #[arg(long, value_name = "N")]
    local_rank: Option<u32>,
}

impl RankOptions {
    /// `None` if this process is on its own.
    pub fn placement(&self) -> Result<Option<Placement>> {
        self.placement_with(|name| {
            std::env::var(name)
                .ok()
                .map(|value| value.trim().to_owned())
                .filter(|value| !value.is_empty())
        })
    }

    fn placement_with(
        &self,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Placement>> {
        let variable = |name: &str| match variable(name) {
            None if name == "SLURM_STEP_NUM_TASKS" && variable("SLURM_JOB_NUM_NODES").is_none() => {
                variable("SLURM_NTASKS")
            }
            value => value,
        };
        let number = |name: &str| {
            variable(name)
                .map(|value| {
                    value.parse::<u32>().with_context(|| format!("{name}={value} is not a number"))
                })
                .transpose()
        };
        let launcher = LAUNCHERS
            .iter()
            .find(|[rank, size, _]| variable(rank).is_some() && variable(size).is_some());
        let from_launcher = |index: usize| launcher.map_or(Ok(None), |names| number(names[index]));
        let Some(rank) = self.rank.or(from_launcher(0)?) else {
            ensure!(self.master.is_none(), "--master needs --rank and --world-size");
            return Ok(None);
        };
        let world_size =
            self.world_size.or(from_launcher(1)?).context("--rank needs --world-size")?;
        ensure!(
            rank < world_size,
            "rank {rank} is outside a world of {world_size}; ranks count from 0"
        );
        if world_size == 1 && self.rank.is_none() && variable("TORCHELASTIC_RUN_ID").is_none() {
            return Ok(None);
        }
        let all_local = ["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"]
            .iter()
            .any(|name| variable(name) == Some(world_size.to_string()));
        let nodes = || {
            ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"]
                .into_iter()
                .find_map(variable)
        };
        let master = self
            .master
            .clone()
            .or(variable("MASTER_ADDR"))
            .or(nodes().map(|list| first_node(&list)));
        let Some(master) = master.or((all_local || world_size == 1).then(|| "127.0.0.1".into()))
        else {
            bail!(
                "rank {rank} of {world_size} does not know where rank 0 is. Give --master HOST, or set MASTER_ADDR"
            );
        };
        let (master, port) = split_port(master.trim())?;
        let usual_port = number("MASTER_PORT")?
            .map(|port| u16::try_from(port).context("MASTER_PORT is above 65535"))
            .transpose()?;
        let port = port.or(usual_port).unwrap_or(DEFAULT_PORT);
        ensure!(port != 0, "the master's port cannot be 0: the other ranks must know it");
        Ok(Some(Placement {
            rank,
            world_size,
            local_rank: self
                .local_rank
                .or(from_launcher(2)?)
                .or(number("SLURM_LOCALID")?)
                .unwrap_or(0),
            master,
            launched: self.rank.is_none(),
            port,
            agent_store: Some(port) == usual_port
                && variable("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True"),
            prefix: format!(
                "ranksnoop/{}",
                variable("TORCHELASTIC_RESTART_COUNT").unwrap_or("0".into())
            ),
        }))
    }
}

/// A host and perhaps a port, with or without `tcp://`.
fn split_port(text: &str) -> Result<(String, Option<u16>)> {
    let text = text.trim_start_matches("tcp://").trim_end_matches('/');
    let (host, port) = host_and_port(text)
        .with_context(|| format!("what follows the colon in `{text}` is not a port"))?;
    ensure!(!host.is_empty(), "`{text}` names no host");
    Ok((host.into(), port))
}

/// The first name of a Slurm list such as `gpu[07-09,12],login1`.
fn first_node(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    loop {
        let (plain, after) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        name += plain;
        let Some((ranges, after)) = after.strip_prefix('[').and_then(|after| after.split_once(']'))
        else {
            return name;
        };
        name += ranges.split(['-', ',']).next().unwrap_or_default();
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placement(variables: &str) -> Result<Option<String>> {
        let variable = |name: &str| {
            variables
                .split(' ')
                .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
                .map(str::to_owned)
        };
        let placement = RankOptions::default().placement_with(variable)?;
        Ok(placement.map(|placement| {
            format!(
                "{}/{} gpu{} {} {}",
                placement.rank,
                placement.world_size,
                placement.local_rank,
                placement.master,
                placement.port
            )
        }))
    }

    #[test]
    fn each_launcher() {
        let slurm = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1 SLURM_STEP_NODELIST=r[2-3]n[07,09],x";
        for (variables, expected) in [
            (slurm.into(), "9/16 gpu1 r2n07 29500"),
            (
                format!(
                    "{slurm} RANK=3 WORLD_SIZE=4 LOCAL_RANK=2 MASTER_ADDR=fd00::1 MASTER_PORT=7"
                ),
                "3/4 gpu2 fd00::1 7",
            ),
            (
                "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2".into(),
                "1/2 gpu0 127.0.0.1 29500",
            ),
            ("PMI_RANK=1 PMI_SIZE=2 MASTER_ADDR=[fd00::1]:8".into(), "1/2 gpu0 fd00::1 8"),
        ] {
            assert_eq!(placement(&variables).unwrap().unwrap(), expected);
        }
    }

    #[test]
    fn a_batch_script_is_on_its_own() {
        assert_eq!(
            placement("SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_JOB_NUM_NODES=2").unwrap(),
            None
        );
    }

    #[test]
    fn refusals_name_the_variable() {
        for (variables, phrase) in [
            ("RANK=x WORLD_SIZE=2", "RANK=x"),
            ("RANK=2 WORLD_SIZE=2", "count from 0"),
            ("PMI_RANK=1 PMI_SIZE=2", "--master"),
        ] {
            assert!(placement(variables).unwrap_err().to_string().contains(phrase));
        }
    }
}
