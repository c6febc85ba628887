//! What each thread of a process is blocked on, from /proc.

use ranksnoop_ebpf::Call;

use super::proc::Handle;
use super::{parse, syscalls};
use ranksnoop_capture::{Direction, SocketId, Threads};

pub struct Thread {
    pub id: u32,
    pub name: String,
    /// As in [`Threads::doing`].
    pub doing: String,
    pub socket: Option<Socket>,
}

/// The socket that a thread's call is on.
#[derive(Clone, Copy)]
pub struct Socket {
    pub descriptor: i32,
    pub inode: u64,
    /// Of a call that moves data.
    pub direction: Option<Direction>,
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
    let known = number.and_then(syscalls::socket_call);
    let socket = known.and_then(|(_, call)| socket_in(process, call, &Vec::from_iter(words)));
    let on_socket = known.map(|(name, _)| name);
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

fn socket_in(process: &Handle, call: Call, arguments: &[&str]) -> Option<Socket> {
    let at = |position: usize, sends: bool| {
        let descriptor =
            i32::from_str_radix(arguments.get(position)?.strip_prefix("0x")?, 16).ok()?;
        let target = process.link(&format!("fd/{descriptor}"))?;
        let inode = target.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()?;
        Some(Socket {
            descriptor,
            inode,
            direction: call.moves_data().then(|| parse::direction(sends)),
        })
    };
    at(0, call.sends()).or_else(|| match call {
        Call::Splice => at(2, true),
        Call::SendFile => at(1, false),
        _ => None,
    })
}

/// Folds threads that are alike. `known` gives a socket's id by its inode.
pub fn folded(threads: Vec<Thread>, known: impl Fn(u64) -> Option<SocketId>) -> Vec<Threads> {
    let mut groups: Vec<Threads> = Vec::new();
    for Thread { name, doing, socket, .. } in threads {
        let socket = socket.and_then(|socket| known(socket.inode));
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
