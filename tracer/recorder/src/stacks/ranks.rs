//! Which of the job's processes are ranks, as opposed to launchers, shells and ranks' helpers.

use std::collections::HashMap;

use super::Progress;
use ranksnoop_capture::{Framework, Pid, ProcessFacts, ProcessId, Rank};

/// Ancestors beyond these are not looked at.
const GENERATIONS: usize = 16;
/// What commonly stands between a launcher and a rank.
const SHELLS: [&str; 7] = ["bash", "dash", "env", "sh", "time", "timeout", "zsh"];

/// Why a process may be a rank, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// It is Python or MPI's, and has a launcher's variable, as all that a rank starts have too.
    Named,
    /// It has such a variable or a training library, and a connection older than the recording.
    Connected,
    /// It has a communicator, or has spoken to a store or a peer.
    Member,
}

pub fn among(
    job: &HashMap<ProcessId, ProcessFacts>,
    progress: &Progress,
) -> HashMap<ProcessId, (Pid, Part)> {
    let parts: HashMap<_, _> = job
        .iter()
        .filter_map(|(id, facts)| Some((*id, (facts.pid, part(facts, progress)?))))
        .collect();
    let mut ranks = parts.clone();
    for (process, (_, own)) in &parts {
        let facts = &job[process];
        let ancestors = std::iter::successors(Some(facts), |child| job.get(&child.parent?));
        for ancestor in ancestors.skip(1).take(GENERATIONS) {
            let Some((_, theirs)) = parts.get(&ancestor.process) else { continue };
            let is_helper = *own != Part::Member && theirs >= own && name(ancestor) == name(facts);
            if is_helper {
                ranks.remove(process);
            } else if *theirs == Part::Named {
                ranks.remove(&ancestor.process);
            }
        }
    }
    ranks
}

fn part(facts: &ProcessFacts, progress: &Progress) -> Option<Part> {
    let is_named = facts.launcher_rank().is_some()
        || facts.variable("NODE_RANK").is_some()
        || facts.has(Framework::Jax);
    let trains = facts.libraries.as_ref().is_some_and(|found| found.torch || found.nccl.is_some());
    if facts.launcher().is_some() || facts.outside {
        None
    } else if progress.is_member(facts.process) {
        Some(Part::Member)
    } else if (is_named || trains) && progress.has_old_connection(facts.process) {
        Some(Part::Connected)
    } else {
        let is_mpi_program =
            facts.variable("PMI_RANK").is_some() && !SHELLS.contains(&&*facts.name);
        (is_named && is_python(facts) || is_mpi_program).then_some(Part::Named)
    }
}

/// What a rank's helpers inherit, and the ranks that it starts do not.
fn name(facts: &ProcessFacts) -> (Option<Rank>, Option<&str>) {
    (facts.launcher_rank().map(|(rank, _)| rank), facts.variable("LOCAL_RANK"))
}

fn is_python(facts: &ProcessFacts) -> bool {
    let program = facts.executable.as_deref().and_then(|path| path.rsplit('/').next());
    facts.script.is_some() || program.is_some_and(|name| name.contains("python"))
}
