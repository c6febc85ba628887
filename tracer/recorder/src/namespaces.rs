//! A view of the machine as one of the job's processes has it.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;

use nix::sched::{CloneFlags, setns};

use super::job_files::Root;
use super::proc::Handle;
use ranksnoop_capture::Netns;

/// The inode of a process's namespace of one `kind`.
pub fn inode(process: impl Display, kind: &str) -> io::Result<u32> {
    Ok(fs::metadata(format!("/proc/{process}/ns/{kind}"))?.ino() as u32)
}

pub struct View {
    pub netns: Netns,
    pub process: Handle,
    net: File,
    uts: File,
    pub root: Root,
}

impl View {
    pub fn of(process: &Handle) -> io::Result<Self> {
        let (net, uts) = (File::open(process.path("ns/net"))?, File::open(process.path("ns/uts"))?);
        let netns = Netns(net.metadata()?.ino() as u32);
        Ok(Self { netns, process: process.clone(), net, uts, root: Root::of(process)? })
    }

    /// Runs `work` on a thread that has the process's network and host name.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        let enter = || {
            for (file, kind) in [(&self.net, "net"), (&self.uts, "uts")] {
                // Entering the namespace that one is in takes privilege too.
                if file.metadata()?.ino() as u32 != inode("thread-self", kind)? {
                    setns(file, CloneFlags::empty())?;
                }
            }
            Ok(work())
        };
        std::thread::scope(|scope| scope.spawn(enter).join())
            .map_err(|_| io::Error::other("a thread panicked"))?
    }
}
