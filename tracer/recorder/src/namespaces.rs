//! The network and the host name that one of the job's processes has.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;

use nix::sched::{CloneFlags, setns};

use super::host;
use super::proc::Handle;
use ranksnoop_capture::Netns;

/// The inode of a process's namespace of one `kind`.
pub fn inode(process: impl Display, kind: &str) -> io::Result<u32> {
    Ok(fs::metadata(format!("/proc/{process}/ns/{kind}"))?.ino() as u32)
}

/// A network namespace, which this keeps alive.
pub struct View {
    pub netns: Netns,
    /// One that was in it.
    pub process: Handle,
    net: File,
}

impl View {
    pub fn of(process: &Handle) -> io::Result<Self> {
        let net = File::open(process.path("ns/net"))?;
        Ok(Self { netns: Netns(net.metadata()?.ino() as u32), process: process.clone(), net })
    }

    /// Runs `work` on a thread that has this network.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        inside(&self.net, "net", work)
    }
}

pub fn host_name(process: &Handle) -> io::Result<String> {
    inside(&File::open(process.path("ns/uts"))?, "uts", host::name)
}

fn inside<T: Send>(namespace: &File, kind: &str, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    // Entering the namespace that one is in takes privilege too.
    if namespace.metadata()?.ino() as u32 == inode("thread-self", kind)? {
        return Ok(work());
    }
    let enter = || Ok(setns(namespace, CloneFlags::empty()).map(|()| work())?);
    std::thread::scope(|scope| scope.spawn(enter).join())
        .map_err(|_| io::Error::other("a thread panicked"))?
}
