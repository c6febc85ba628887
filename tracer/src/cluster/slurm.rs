//! The nodes of a Slurm job, each reached by a step of that job.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::hostlist::{self, HostName};
use super::route::{Route, Target, answer_of};

/// A step that takes nothing from the job's own, and waits for nothing that they hold. Each node
/// has its own, since one for all would wait for a node that is down.
const STEP: [&str; 11] = [
    "--overlap",
    "--nodes=1",
    "--ntasks=1",
    "--mem=0",
    "--gres=none",
    "--cpu-bind=none",
    "--mpi=none",
    "--export=ALL",
    "--chdir=/",
    "--job-name=ranksnoop",
    "--quiet",
];
/// These find the cluster. Slurm's other variables are options, or describe another allocation.
const KEPT_VARIABLES: [&str; 4] =
    ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"];

pub fn nodes(job: u64) -> Result<Vec<HostName>> {
    let mut squeue = Command::new("squeue");
    squeue.args(["--noheader", "--states=all", "--format=%A %T %N", &format!("--jobs={job}")]);
    option_variables().iter().for_each(|name| _ = squeue.env_remove(name));
    let listing = answer_of(&mut squeue)
        .with_context(|| format!("cannot list the nodes of job {job}. `squeue --me` lists jobs"))?;
    nodes_in(&listing, job)
}

/// The listing of an array's job has a line for each of its siblings too.
fn nodes_in(listing: &str, job: u64) -> Result<Vec<HostName>> {
    let line = listing.lines().find_map(|line| line.trim().strip_prefix(&format!("{job} ")));
    let line = line.with_context(|| format!("there is no job {job}. `squeue --me` lists jobs"))?;
    let (state, nodes) = line.split_once(' ').unwrap_or((line, ""));
    ensure!(state == "RUNNING", "job {job} is {state}. Attach while it is running");
    hostlist::parse(nodes)
}

pub fn steps(job: u64, nodes: Vec<HostName>) -> Vec<Target> {
    let hidden_variables = option_variables();
    let target = |name| {
        let own = [format!("--jobid={job}"), format!("--nodelist={name}"), "sh".into()];
        let arguments = STEP.into_iter().map(String::from).chain(own).collect();
        let hidden_variables = hidden_variables.clone();
        Target { name, route: Ok(Route { program: "srun".into(), arguments, hidden_variables }) }
    };
    nodes.into_iter().map(target).collect()
}

fn option_variables() -> Vec<String> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let is_option = |name: &String| {
        ["SLURM_", "SRUN_", "SQUEUE_"].iter().any(|prefix| name.starts_with(prefix))
            && !KEPT_VARIABLES.contains(&name.as_str())
    };
    names.filter(is_option).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_that_job_and_only_while_it_runs() {
        let listing = "420 RUNNING a1\n42 RUNNING gpu[08-09]\n43 PENDING \n";
        assert_eq!(nodes_in(listing, 42).unwrap(), hostlist::parse("gpu08,gpu09").unwrap());
        assert!(nodes_in(listing, 43).unwrap_err().to_string().contains("is PENDING"));
        assert!(nodes_in(listing, 4).unwrap_err().to_string().contains("no job 4"));
    }
}
