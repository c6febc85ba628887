//! Any file is refused or opens, and what opens can be written again.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use nix::sys::memfd::{MFdFlags, memfd_create};

use ranksnoop_capture::{self as capture, Body, Event, Loaded};

/// Opens `content` as `ranksnoop report` opens a file.
pub(crate) fn load(content: &[u8]) -> Option<Loaded> {
    let mut file = File::from(memfd_create("capture", MFdFlags::empty()).expect("a memory file"));
    file.write_all(content).expect("room for the input");
    capture::load(&[format!("/proc/self/fd/{}", file.as_raw_fd()).into()], capture::Extent::Digest)
        .ok()
}

pub fn check(input: &[u8]) {
    let Some(Loaded { captures, .. }) = load(input) else { return };
    for capture in &captures {
        let whole = !capture.damaged && capture.events.iter().any(|event| event.body == Body::End);
        assert!(whole || capture.cut_off, "a partial capture is not marked");
    }
    for event in captures.iter().flat_map(|capture| &capture.events) {
        let line = serde_json::to_string(event).expect("an event that can be written");
        assert_eq!(serde_json::from_str::<Event>(&line).ok().as_ref(), Some(event), "{line}");
    }
}
