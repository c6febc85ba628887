//! What each thread of a process is blocked on, from /proc.

use super::proc::Handle;
use super::syscalls;
use ranksnoop_capture::{SocketId, Threads};

pub struct Thread {
    pub id: u32,
    pub name: String,
    /// As in [`Threads::doing`].
    pub doing: String,
    /// The descriptor and inode of the socket that its call is on.
    pub socket: Option<(i32, u64)>,
}

pub fn of(process: &Handle) -> Vec<Thread> {
    process.threads().map(|stat| thread(process, stat)).collect()
}

fn thread(process: &Handle, stat: procfs::process::Stat) -> Thread {
    let read = |file| process.text(&format!("task/{}/{file}", stat.pid)).unwrap_or_default();
    // Reading this takes the right to ptrace, which Yama keeps from an ordinary user.
    let call = read("syscall");
    let mut words = call.split_whitespace();
    let number = words.next().and_then(|number| number.parse().ok());
    let on_socket = number.and_then(syscalls::socket_call).map(|(name, _)| name);
    let socket = || {
        let descriptor = i32::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
        let target = process.link(&format!("fd/{descriptor}"))?;
        Some((descriptor, target.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()?))
    };
    let socket = on_socket.and_then(|_| { socket }());
    let doing = match (stat.state, on_socket.or(number.and_then(syscalls::wait))) {
        ('T' | 't', _) => "stopped".into(),
        ('R', _) => "running".into(),
        (_, Some(name)) => name.into(),
        _ => Some(read("wchan"))
            .filter(|function| function.len() > 1)
            .unwrap_or("an unknown call".into()),
    };
    Thread { id: stat.pid as u32, name: stat.comm, doing, socket }
}

/// Folds threads that are alike. `known` gives a socket's id by its inode.
pub fn folded(threads: Vec<Thread>, known: impl Fn(u64) -> Option<SocketId>) -> Vec<Threads> {
    let mut groups: Vec<Threads> = Vec::new();
    for Thread { name, doing, socket, .. } in threads {
        let socket = socket.and_then(|(_, inode)| known(inode));
        match groups
            .iter_mut()
            .find(|group| (&group.name, &group.doing, group.socket) == (&name, &doing, socket))
        {
            Some(group) => group.count += 1,
            None => groups.push(Threads { name, count: 1, doing, socket }),
        }
    }
    groups
}
