//! Whether a cgroup's freezer holds a process, which then looks as if it were merely asleep.

use std::fs;

use crate::proc::Handle;

pub fn holds(process: &Handle) -> bool {
    let says = |mount: &str, cgroup: &str, file: &str, line: &str| {
        let text = fs::read_to_string(format!("/sys/fs/cgroup{mount}{cgroup}/{file}"));
        text.is_ok_and(|text| text.lines().any(|own| own == line))
    };
    let is_frozen = |line: &str| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        // It lies outside the recorder's cgroup namespace.
        [.., cgroup] if cgroup.contains("/..") => false,
        [_, "freezer", cgroup] => says("/freezer", cgroup, "freezer.state", "FROZEN"),
        [_, "", cgroup] => {
            ["", "/unified"].iter().any(|mount| says(mount, cgroup, "cgroup.events", "frozen 1"))
        }
        _ => false,
    };
    process.text("cgroup").is_some_and(|cgroups| cgroups.lines().any(is_frozen))
}
