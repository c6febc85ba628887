//! Which process holds each socket.

use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::sys::stat::fstat;
use procfs::process::FDTarget;

use super::namespaces;
use super::snapshot::Entry;
use ranksnoop_capture::{Netns, TcpState};

#[derive(Clone, Copy)]
pub struct Holder {
    pub pid: u32,
    descriptor: i32,
}

/// The oldest holder of each socket, by inode, among the processes of one namespace. The others
/// are mostly children that inherited it, as a data loader's workers do.
pub fn of(netns: Netns) -> HashMap<u64, Holder> {
    let inside = super::proc::all()
        .filter(|process| namespaces::inode(process.pid, "net").ok() == Some(netns.0));
    let mut by_age: Vec<_> =
        inside.filter_map(|process| Some((process.stat().ok()?.starttime, process.pid))).collect();
    by_age.sort_unstable();
    let mut holders = HashMap::new();
    for process in by_age.into_iter().filter_map(|(_, pid)| procfs::process::Process::new(pid).ok())
    {
        for file in process.fd().into_iter().flatten().flatten() {
            if let FDTarget::Socket(inode) = file.target {
                holders
                    .entry(inode)
                    .or_insert(Holder { pid: process.pid as u32, descriptor: file.fd });
            }
        }
    }
    holders
}

/// The sockets that are bound to `port` and nothing else, which no list shows before Linux 6.8.
/// It borrows each unlisted TCP socket for one `getsockname`.
pub fn merely_bound(port: u16, listed: &[Entry], holders: &HashMap<u64, Holder>) -> Vec<Entry> {
    let listed: HashSet<_> = listed.iter().map(|entry| entry.inode).collect();
    let unlisted =
        holders.iter().filter(|(inode, holder)| !listed.contains(inode) && is_tcp(**holder));
    unlisted
        .filter_map(|(inode, holder)| {
            // The pid or the descriptor may have been reused since they were listed.
            let is_same = |socket: &OwnedFd| fstat(socket).is_ok_and(|stat| stat.st_ino == *inode);
            let local = TcpListener::from(borrow(*holder).filter(is_same)?).local_addr().ok()?;
            (local.port() == port)
                .then(|| Entry::new(TcpState::Closed, local, (local.ip(), 0).into(), *inode))
        })
        .collect()
}

fn is_tcp(Holder { pid, descriptor }: Holder) -> bool {
    let Ok(path) = CString::new(format!("/proc/{pid}/fd/{descriptor}")) else { return false };
    let mut name = [0u8; 32];
    // SAFETY: both strings are terminated, and the length is that of `name`.
    unsafe {
        libc::getxattr(
            path.as_ptr(),
            c"system.sockprotoname".as_ptr(),
            name.as_mut_ptr().cast(),
            name.len(),
        )
    };
    name.starts_with(b"TCP")
}

fn borrow(holder: Holder) -> Option<OwnedFd> {
    let owned = |result: libc::c_long| {
        // SAFETY: a result that is not negative is a new descriptor that nothing else owns.
        (result >= 0).then(|| unsafe { OwnedFd::from_raw_fd(result as i32) })
    };
    // SAFETY: the call takes only integers.
    let process = owned(unsafe { libc::syscall(libc::SYS_pidfd_open, holder.pid, 0) })?;
    // SAFETY: the call takes only integers.
    owned(unsafe {
        libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), holder.descriptor, 0)
    })
}
