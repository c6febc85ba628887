//! The ends of a socket that are not in the kernel's record as numbers.

use std::net::SocketAddr;

use procfs::process::Process;
use ranksnoop_ebpf::CallRecord;

use super::{Line, Paths};
use ranksnoop_capture::wire;

/// An address that a call was given, or has received from.
pub enum Address {
    Internet(SocketAddr),
    Unix(String),
}

impl Address {
    pub fn in_call(record: &CallRecord) -> Option<Self> {
        let bytes = record.pointed_at.get(..record.pointed_length as usize)?;
        let (family, rest) = bytes.split_first_chunk()?;
        match i32::from(u16::from_ne_bytes(*family)) {
            libc::AF_UNIX => unix_name(rest).map(Self::Unix),
            _ => wire::sockaddr(bytes).map(Self::Internet),
        }
    }
}

/// From the bytes that follow a record's payload.
pub fn paths(record: &CallRecord, names: &[u8]) -> Option<Paths> {
    let (local, remote) = names.split_at_checked(record.name_lengths[0].into())?;
    let paths = Paths { local: unix_name(local), remote: unix_name(remote) };
    (paths.local.is_some() || paths.remote.is_some()).then_some(paths)
}

/// From `sun_path`. An abstract name's zeroes are written `@`, as in /proc/net/unix.
fn unix_name(bytes: &[u8]) -> Option<String> {
    let name = match bytes.first()? {
        0 => bytes,
        _ => bytes.split(|byte| *byte == 0).next()?,
    };
    Some(String::from_utf8_lossy(name).replace('\0', "@"))
}

/// Fills in a socket from /proc, which does not name a Unix socket's peer.
pub fn look_up(inode: u64, line: &mut Line) -> Option<()> {
    let process = Process::new(line.pid.0 as i32).ok()?;
    let tcp = || {
        let mut entries = [process.tcp(), process.tcp6()].into_iter().flatten().flatten();
        let entry = entries.find(|entry| entry.inode == inode)?;
        Some(("tcp", entry.local_address, entry.remote_address))
    };
    let udp = || {
        let mut entries = [process.udp(), process.udp6()].into_iter().flatten().flatten();
        let entry = entries.find(|entry| entry.inode == inode)?;
        Some(("udp", entry.local_address, entry.remote_address))
    };
    if let Some((transport, local, remote)) = tcp().or_else(udp) {
        let known = |end: SocketAddr| {
            (end.port() != 0).then(|| SocketAddr::new(end.ip().to_canonical(), end.port()))
        };
        (line.transport, line.local, line.remote) =
            (Some(transport.into()), known(local), known(remote));
    } else {
        let entry = process.unix().ok()?.into_iter().find(|entry| entry.inode == inode)?;
        line.transport = Some("unix".into());
        line.paths.local = entry.path.map(|path| path.to_string_lossy().into());
    }
    Some(())
}
