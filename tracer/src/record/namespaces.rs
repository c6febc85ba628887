//! A view of the machine as one of the job's processes has it.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sched::{CloneFlags, setns};

use crate::capture::{Netns, Pid};

const LARGEST_FILE: u64 = 16 << 20;

/// The inode of a process's namespace of one `kind`.
pub fn inode(process: impl Display, kind: &str) -> io::Result<u32> {
    Ok(fs::metadata(format!("/proc/{process}/ns/{kind}"))?.ino() as u32)
}

pub struct View {
    pub netns: Netns,
    pub pid: Pid,
    net: File,
    uts: File,
    pub root: Root,
}

impl View {
    pub fn of(pid: Pid) -> io::Result<Self> {
        let net = File::open(format!("/proc/{pid}/ns/net"))?;
        let uts = File::open(format!("/proc/{pid}/ns/uts"))?;
        Ok(Self { netns: Netns(net.metadata()?.ino() as u32), pid, net, uts, root: Root::of(pid)? })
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

/// A process's root folder, and the user whose files may be read in it.
pub struct Root {
    dir: File,
    uid: u32,
}

impl Root {
    pub fn of(pid: Pid) -> io::Result<Self> {
        // The real user: a setuid program's environment is still its caller's.
        let status =
            procfs::process::Process::new(pid.0 as i32).and_then(|process| process.status());
        let uid = status.map_err(io::Error::other)?.ruid;
        Ok(Self { dir: File::open(format!("/proc/{pid}/root"))?, uid })
    }

    /// The user's home folder according to the /etc/passwd in it.
    pub fn home(&self) -> Option<String> {
        let uid = self.uid.to_string();
        self.read("/etc/passwd")?.lines().find_map(|line| {
            match line.split(':').collect::<Vec<_>>()[..] {
                [_, _, id, _, _, home, _] if id == uid => Some(home.into()),
                _ => None,
            }
        })
    }

    /// Finds a path as the process would, without opening what lies there.
    fn locate(&self, path: &str) -> Option<File> {
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT);
        openat2(&self.dir, path, how).ok().map(File::from)
    }

    /// A file that the process could read itself. The user chooses what lies at the path, so
    /// root must neither block on it nor lend its rights.
    pub fn open(&self, path: &str) -> Option<File> {
        let place = self.locate(path)?;
        let metadata = place.metadata().ok()?;
        // The files of /proc, some of which block, have no size.
        let plain = metadata.is_file() && metadata.len() > 0;
        let readable = metadata.uid() == self.uid || metadata.mode() & 0o004 != 0;
        (plain && readable).then(|| File::open(path_of(&place)).ok())?
    }

    pub fn read(&self, path: &str) -> Option<String> {
        let mut bytes = Vec::new();
        self.open(path)?.take(LARGEST_FILE).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into())
    }

    /// The names in a folder, in order.
    pub fn list(&self, path: &str) -> Vec<String> {
        let entries = self.locate(path).and_then(|place| fs::read_dir(path_of(&place)).ok());
        let mut names: Vec<_> = entries
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into())
            .collect();
        names.sort();
        names
    }
}

fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file))
}
