//! Processes in which a probe would do harm.
//!
//! A probe is a breakpoint instruction in the process's code. The kernel takes a debugger's
//! breakpoint at that address for its own. A program that translates code, as valgrind does, copies
//! the instruction to where the kernel does not know it, and the process dies of SIGTRAP.

use super::mappings::MappedFile;
use crate::proc::Handle;
use ranksnoop_capture::Pid;

/// These use ptrace and set no breakpoints.
const ONLOOKERS: [&str; 2] = ["py-spy", "strace"];
/// How the file names of DynamoRIO, Pin and QEMU's user mode begin.
const TRANSLATORS: [&str; 4] = ["libdynamorio.", "libpinvm.", "pinbin", "qemu-"];
/// How the names of valgrind's tools end, as in `memcheck-amd64-linux`.
const VALGRIND_TOOLS: [&str; 2] = ["-amd64-linux", "-arm64-linux"];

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
