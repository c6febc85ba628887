//! What a call's arguments and bytes mean.

use std::collections::HashMap;

use ranksnoop_ebpf::{Call, CallRecord, Entered};
use zerocopy::FromBytes;

use super::addresses::{self, Address};
use super::{Line, Outcome, Paths};
use crate::threads::{Socket, Thread};
use crate::{now, parse, syscalls};
use ranksnoop_capture::Protocol;
use ranksnoop_capture::wire::{Chunk, Conversation, Side, dns};
use ranksnoop_capture::{Errno, HostTime, Pid, Question, Resolution};

/// Sockets that end with their process are never seen to close.
const MOST_CONNECTIONS: usize = 65_536;

const OPTIONS: &[(i32, i32, &str)] = &[
    (libc::SOL_SOCKET, libc::SO_ERROR, "SO_ERROR"),
    (libc::SOL_SOCKET, libc::SO_KEEPALIVE, "SO_KEEPALIVE"),
    (libc::SOL_SOCKET, libc::SO_LINGER, "SO_LINGER"),
    (libc::SOL_SOCKET, libc::SO_RCVBUF, "SO_RCVBUF"),
    (libc::SOL_SOCKET, libc::SO_RCVTIMEO, "SO_RCVTIMEO"),
    (libc::SOL_SOCKET, libc::SO_REUSEADDR, "SO_REUSEADDR"),
    (libc::SOL_SOCKET, libc::SO_REUSEPORT, "SO_REUSEPORT"),
    (libc::SOL_SOCKET, libc::SO_SNDBUF, "SO_SNDBUF"),
    (libc::SOL_SOCKET, libc::SO_SNDTIMEO, "SO_SNDTIMEO"),
    (libc::IPPROTO_TCP, libc::TCP_NODELAY, "TCP_NODELAY"),
    (libc::IPPROTO_IPV6, libc::IPV6_V6ONLY, "IPV6_V6ONLY"),
];

/// A TCP connection whose start was seen.
struct Connection {
    side: Side,
    conversation: Conversation,
    /// Bytes received and sent.
    offsets: [u64; 2],
    protocol: Option<String>,
}

pub struct Details {
    /// By inode.
    connections: HashMap<u64, Connection>,
    /// Of Unix sockets, by inode, for the calls whose records lack them.
    paths: HashMap<u64, Paths>,
    shown_bytes: usize,
}

impl Details {
    pub fn new(shown_bytes: usize) -> Self {
        Self { connections: HashMap::new(), paths: HashMap::new(), shown_bytes }
    }

    pub fn unfinished(&self, entered: &Entered) -> Option<Line> {
        let (ends, (name, call)) = (&entered.ends, syscalls::socket_call(entered.number)?);
        let transport = match (i32::from(ends.family), i32::from(ends.protocol)) {
            (libc::AF_INET | libc::AF_INET6, libc::IPPROTO_TCP) => "tcp",
            (libc::AF_INET | libc::AF_INET6, libc::IPPROTO_UDP) => "udp",
            (libc::AF_UNIX, _) => "unix",
            (libc::AF_NETLINK, _) => "netlink",
            _ => "other",
        };
        let address = |ip, port| {
            Some(parse::address(ends.family, ip, port))
                .filter(|address| address.port() != 0 && matches!(transport, "tcp" | "udp"))
        };
        Some(Line {
            t: HostTime(entered.time),
            descriptor: (call != Call::Create).then_some(entered.descriptor),
            transport: (ends.inode != 0).then(|| transport.into()),
            protocol: self
                .connections
                .get(&ends.inode)
                .and_then(|connection| connection.protocol.clone()),
            local: address(ends.local, ends.local_port),
            remote: address(ends.remote, ends.remote_port),
            paths: self.paths.get(&ends.inode).cloned().unwrap_or_default(),
            direction: call.moves_data().then(|| parse::direction(entered.sends != 0)),
            ..bare(Pid(entered.pid), entered.thread, name)
        })
    }

    pub fn returned(&mut self, record: &CallRecord, tail: &[u8]) -> Option<Line> {
        let (entered, (data, names)) =
            (&record.entered, tail.split_at_checked(record.captured as usize)?);
        if let Some(paths) = addresses::paths(record, names) {
            if self.paths.len() >= MOST_CONNECTIONS {
                self.paths.clear();
            }
            self.paths.insert(entered.ends.inode, paths);
        }
        let ((name, call), mut line) =
            (syscalls::socket_call(entered.number)?, self.unfinished(entered)?);
        match entered.time {
            0 => line.t = HostTime(record.head.time),
            start => line.nanoseconds = Some(record.head.time.saturating_sub(start)),
        }
        line.outcome = u64::try_from(record.result)
            .map_or(Outcome::Failed(Errno(-record.result as i32)), Outcome::Returned);
        line.payload = data[..data.len().min(self.shown_bytes)].into();
        line.is_cut = record.is_cut != 0 || data.len() > self.shown_bytes;
        match (call, Address::in_call(record)) {
            // The socket has the port that the kernel chose.
            (Call::Bind, _) if record.result == 0 => {}
            (Call::Control | Call::Create, _) | (_, None) => {}
            (Call::Bind, Some(Address::Internet(asked))) => line.local = Some(asked),
            (Call::Bind, Some(Address::Unix(asked))) => line.paths.local = Some(asked),
            (_, Some(Address::Internet(other))) => line.remote = Some(other),
            (_, Some(Address::Unix(other))) => line.paths.remote = Some(other),
        }
        match name {
            "socketpair" if record.result == 0 => line.detail = pair(record),
            "listen" => line.detail = Some(format!("backlog {}", record.arguments[0] as i32)),
            "getsockopt" | "setsockopt" => line.detail = Some(option(record)),
            _ => {}
        }
        match (line.transport.as_deref(), call) {
            (Some("udp"), _) if line.remote.is_some_and(|remote| remote.port() == 53) => {
                (line.protocol, line.detail) =
                    (Some("dns".into()), dns::packet(data).map(question).or(line.detail));
            }
            (Some("tcp"), Call::Connect) if record.result != -i64::from(libc::EISCONN) => {
                self.open(entered, Side::Client)
            }
            (Some("tcp"), Call::Accept) if record.result >= 0 => self.open(entered, Side::Server),
            (Some("tcp"), Call::Close) => drop(self.connections.remove(&entered.ends.inode)),
            (Some("tcp"), _) if call.moves_data() && record.result > 0 => {
                self.decode(record, call, data, &mut line);
            }
            _ => {}
        }
        Some(line)
    }

    fn open(&mut self, entered: &Entered, side: Side) {
        if self.connections.len() >= MOST_CONNECTIONS {
            self.connections.clear();
        }
        let connection = Connection {
            side,
            conversation: Conversation::with_repeats(),
            offsets: [0; 2],
            protocol: None,
        };
        self.connections.insert(entered.ends.inode, connection);
    }

    fn decode(
        &mut self,
        record: &CallRecord,
        call: Call,
        bytes: &[u8],
        line: &mut Line,
    ) -> Option<()> {
        let flags = match call {
            Call::Receive => record.arguments[2],
            Call::ReceiveMessage => record.arguments[1],
            // These give a count of messages, so the place in the stream is lost.
            Call::SendMessages | Call::ReceiveMessages => {
                return self.connections.remove(&record.entered.ends.inode).map(drop);
            }
            _ => 0,
        };
        let connection = self
            .connections
            .get_mut(&record.entered.ends.inode)
            .filter(|_| flags & libc::MSG_PEEK as u64 == 0)?;
        let (sending, length) = (record.entered.sends != 0, record.result as u64);
        let offset = &mut connection.offsets[usize::from(sending)];
        line.messages = connection
            .conversation
            .feed(connection.side.speaker(sending), Chunk { offset: *offset, length, bytes });
        *offset += length;
        connection.protocol = connection
            .protocol
            .take()
            .or_else(|| Some(line.messages.iter().find_map(Protocol::of)?.to_string()));
        line.protocol.clone_from(&connection.protocol);
        Some(())
    }
}

pub fn bare(pid: Pid, thread: u32, call: &str) -> Line {
    Line {
        t: now(),
        pid,
        thread,
        call: call.into(),
        descriptor: None,
        transport: None,
        protocol: None,
        local: None,
        remote: None,
        paths: Paths::default(),
        direction: None,
        outcome: Outcome::Unfinished,
        nanoseconds: None,
        messages: Vec::new(),
        detail: None,
        payload: Vec::new(),
        is_cut: false,
        library: None,
    }
}

/// The socket call that a thread was already in when the trace began.
pub fn blocked(pid: Pid, thread: &Thread) -> Option<Line> {
    let Socket { descriptor, inode, direction } = thread.socket?;
    let mut line = Line {
        descriptor: Some(descriptor),
        transport: Some("other".into()),
        direction,
        ..bare(pid, thread.id, &thread.doing)
    };
    addresses::look_up(inode, &mut line);
    Some(line)
}

fn pair(record: &CallRecord) -> Option<String> {
    let ([first, second], _) = <[i32; 2]>::read_from_prefix(&record.pointed_at).ok()?;
    Some(format!("descriptors {first} and {second}"))
}

fn option(record: &CallRecord) -> String {
    let [level, number, _] = record.arguments.map(|argument| argument as i32);
    let [a, b, c, d, ..] = record.pointed_at;
    match (
        OPTIONS.iter().find(|known| (known.0, known.1) == (level, number)),
        i32::from_ne_bytes([a, b, c, d]),
    ) {
        // Some options hold keys, so an unknown one's value is not shown.
        (None, _) => format!("option {number} of level {level}"),
        (Some((.., name)), _) if record.result < 0 => (*name).into(),
        (Some((.., "SO_ERROR")), errno @ 1..) => format!("SO_ERROR {}", Errno(errno)),
        (Some((.., name)), value) => format!("{name} {value}"),
    }
}

fn question(packet: dns::Packet) -> String {
    let kind = match packet.question {
        Question::Ipv4 => "A",
        Question::Ipv6 => "AAAA",
        Question::Reverse => "PTR",
        Question::Address | Question::Other => "query",
    };
    let outcome =
        packet.resolution.map_or(String::new(), |resolution: Resolution| format!(": {resolution}"));
    format!("DNS {kind} {}{outcome}", packet.name)
}
