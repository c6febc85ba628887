//! Runs one case, and holds what was seen against its signs.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use crate::cases::{Case, Fault, Job};
use crate::deadline::Deadline;
use crate::jobs::Site;
use crate::machine::Machine;
use crate::process::Process;
use crate::signs::{Seen, Sign};
use crate::summary::Mark;

const POLL: Duration = Duration::from_millis(500);
const INCONCLUSIVE: i32 = 3;

pub fn run(
    case: &Case,
    machine: &Machine,
    folder: &Path,
    deadline: &Deadline,
) -> Result<Vec<Mark>> {
    if let Some(need) = lacking(case, machine) {
        return Ok(vec![Mark::Unchecked(format!("the whole case, which needs {need}"))]);
    }
    fs::create_dir(folder)?;
    let network = machine.hosts()?;
    let site = Site { machine, network: network.as_ref(), folder };
    let mut commands = site.commands(&case.job);
    let mut _bystander = None;
    match (&case.fault, &network) {
        (Some(Fault::Variable(name, value)), _) => _ = commands[1].env(name, value),
        (Some(Fault::Bystander(start)), Some(network)) => {
            match start(network, &machine.ranksnoop()) {
                Ok(process) => _bystander = Some(process),
                Err(error) => return Ok(vec![Mark::Unchecked(format!("{error:#}"))]),
            }
        }
        _ => {}
    }
    let seen = watch(case, &site, commands, deadline)?;
    let mut marks: Vec<_> = case.signs.iter().map(|sign| mark(sign, &seen, machine)).collect();
    marks.extend(seen.diagnosis().map(|line| Mark::Remark(format!("ranksnoop: {line}"))));
    if marks.iter().any(|mark| matches!(mark, Mark::Missed(_))) {
        let lines: Vec<_> = seen.log.lines().filter(|line| !line.contains("NCCL INFO")).collect();
        let last = &lines[lines.len().saturating_sub(8)..];
        marks.extend(last.iter().map(|line| Mark::Remark(format!("| {line}"))));
    }
    Ok(marks)
}

/// A healthy job is worth running anywhere. A fault needs its hosts, and a tracer to name it.
fn lacking(case: &Case, machine: &Machine) -> Option<&'static str> {
    match case.fault {
        _ if matches!(case.job, Job::Torch(_)) && machine.torch.is_err() => Some("PyTorch"),
        Some(_) if machine.tracing.is_err() => Some("eBPF"),
        Some(_) if machine.namespaces.is_err() => Some("network namespaces"),
        _ => None,
    }
}

fn mark(sign: &Sign, seen: &Seen, machine: &Machine) -> Mark {
    if sign.needs_tracing() && machine.tracing.is_err() {
        Mark::Unchecked(format!("{sign}, which needs eBPF"))
    } else if sign.needs_gpu() && machine.stub.is_some() {
        Mark::NeedsGpu(sign.to_string())
    } else if sign.shows_in(seen) {
        Mark::Saw(sign.to_string())
    } else {
        Mark::Missed(sign.to_string())
    }
}

/// Lets the job run until it ends, its fault shows or time is up.
fn watch(case: &Case, site: &Site, commands: Vec<Command>, deadline: &Deadline) -> Result<Seen> {
    let log = |node| site.folder.join(format!("node{node}.log"));
    let mut jobs = Vec::new();
    for (node, mut command) in commands.into_iter().enumerate() {
        jobs.push(Process::start(&mut command, &log(node))?);
    }
    let logs: Vec<_> = (0..jobs.len()).map(log).collect();
    let look = |succeeded| -> Result<Seen> {
        // The probe writes its own, with its results.
        if matches!(case.job, Job::Torch(_)) {
            let mut report = Command::new(site.machine.ranksnoop());
            report.args(["report", "--format", "json", "-o"]).arg(site.report());
            report.arg(site.captures()).output()?;
        }
        let report = fs::read(site.report()).unwrap_or_default();
        let log = logs.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?.concat();
        Ok(Seen {
            report: serde_json::from_slice(&report).unwrap_or_default(),
            log: String::from_utf8_lossy(&log).into(),
            succeeded,
        })
    };
    while !deadline.has_passed() && jobs.iter_mut().any(|job| job.status().is_none()) {
        std::thread::sleep(POLL);
        if case.fault.is_some() {
            let seen = look(false)?;
            if case.signs.iter().all(|sign| sign.is_near(&seen)) {
                break;
            }
        }
    }
    let untraced_probe = matches!(case.job, Job::Probe) && site.machine.tracing.is_err();
    let good = if untraced_probe { INCONCLUSIVE } else { 0 };
    let succeeded =
        jobs.iter_mut().all(|job| job.status().and_then(|end| end.code()) == Some(good));
    Process::stop_all(jobs);
    look(succeeded)
}
