//! What a rank has started: its loaders, and programs that work for it.

use std::collections::HashSet;
use std::fs;

use procfs::process::Stat;

use crate::proc::{self, Handle};
use ranksnoop_capture::Pid;

const MOST: usize = 256;

/// Its living descendants, nearest first, without other `ranks` and what those have started.
pub fn of(rank: &Handle, ranks: &HashSet<Pid>) -> Vec<(Handle, Stat)> {
    let (mut family, mut parent) = (Vec::<(Handle, Stat)>::new(), rank.clone());
    for visited in 0.. {
        let pids = children(&parent).into_iter().filter(|pid| !ranks.contains(pid));
        let opened = pids.filter_map(Handle::open).filter_map(|child| {
            // The pid may have gone to another process since it was listed.
            let stat = child.stat().filter(|stat| stat.ppid as u32 == parent.pid.0)?;
            proc::is_alive(&stat).then_some((child, stat))
        });
        family.extend(opened.take(MOST - family.len()));
        let Some((next, _)) = family.get(visited) else { break };
        parent = next.clone();
    }
    family
}

fn children(parent: &Handle) -> Vec<Pid> {
    // Only a kernel with CONFIG_PROC_CHILDREN lists them.
    if fs::metadata("/proc/thread-self/children").is_err() {
        let stats = proc::all().filter_map(|process| process.stat().ok());
        let own = stats.filter(|stat| stat.ppid as u32 == parent.pid.0);
        return own.map(|stat| Pid(stat.pid as u32)).collect();
    }
    let tasks = fs::read_dir(parent.path("task")).into_iter().flatten().flatten();
    let lists: String =
        tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|pid| pid.parse().ok().map(Pid)).collect()
}
