//! Processes in which a probe would do harm.
//!
//! A probe is a breakpoint instruction in the process's code. The kernel takes a debugger's
//! breakpoint at that address for its own. A program that translates code, as valgrind does, copies
//! the instruction to where the kernel does not know it, and the process dies of SIGTRAP.
//!
//! The kernel knows a probe by its file and offset. In a process that has ever had one, it swallows
//! a debugger's breakpoint for as long as any process has a probe at that place. So a debugger that
//! attaches costs every process its probes on the same libraries.

use std::collections::{HashMap, HashSet};

use super::mappings::MappedFile;
use super::probing::FileId;
use crate::proc::Handle;
use ranksnoop_capture::Pid;

/// These use ptrace and set no breakpoints.
const ONLOOKERS: [&str; 2] = ["py-spy", "strace"];
/// How the file names of DynamoRIO, Pin and QEMU's user mode begin.
const TRANSLATORS: [&str; 4] = ["libdynamorio.", "libpinvm.", "pinbin", "qemu-"];
/// How the names of valgrind's tools end, as in `memcheck-amd64-linux`.
const VALGRIND_TOOLS: [&str; 2] = ["-amd64-linux", "-arm64-linux"];

/// The libraries that have had probes in each process that a debugger has now.
#[derive(Default)]
pub struct Debuggees {
    libraries: HashMap<Pid, HashSet<FileId>>,
    /// It grows with each change.
    pub version: u64,
}

impl Debuggees {
    pub fn add(&mut self, pid: Pid, probed: &HashSet<FileId>) {
        if !probed.is_empty() && self.libraries.insert(pid, probed.clone()).is_none() {
            self.version += 1;
        }
    }

    pub fn remove(&mut self, pid: Pid) {
        self.version += u64::from(self.libraries.remove(&pid).is_some());
    }

    pub fn use_any_of(&self, libraries: &HashSet<FileId>) -> bool {
        self.libraries.values().any(|theirs| !theirs.is_disjoint(libraries))
    }
}

pub fn is_debugged(process: &Handle) -> bool {
    let Some(tracer @ 1..) = process.status().map(|status| status.tracerpid) else { return false };
    let program = Handle::open(Pid(tracer as u32)).and_then(|tracer| tracer.link("exe"));
    !program.is_some_and(|path| ONLOOKERS.contains(&file_name(&path)))
}

pub fn translates_code(file: &MappedFile) -> bool {
    let name = file_name(&file.path);
    TRANSLATORS.iter().any(|start| name.starts_with(start))
        || VALGRIND_TOOLS.iter().any(|end| name.ends_with(end))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
