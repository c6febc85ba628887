//! The TCP sockets of a network namespace as they are now.

use std::io;
use std::net::SocketAddr;

use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags,
};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use zerocopy::FromBytes;

use super::namespaces::View;
use super::netlink;
use super::parse::tcp_state;
use super::tcp_info::TcpInfo;
use ranksnoop_capture::wire::canonical;
use ranksnoop_capture::{Pid, TcpState};

pub struct Entry {
    pub state: TcpState,
    pub local: SocketAddr,
    pub remote: Option<SocketAddr>,
    /// 0 when no process holds it.
    pub inode: u64,
    /// For a listener, the connections that wait and the most that may.
    pub unread: u32,
    pub unacked: u32,
    pub drops: u32,
    pub info: Option<TcpInfo>,
}

impl Entry {
    pub fn new(state: TcpState, local: SocketAddr, remote: SocketAddr, inode: u64) -> Self {
        let remote = (remote.port() != 0).then(|| canonical(remote));
        Self {
            state,
            local: canonical(local),
            remote,
            inode,
            unread: 0,
            unacked: 0,
            drops: 0,
            info: None,
        }
    }
}

/// A sock_diag connection, which stays in the namespace that it was made in. Without the
/// privilege to go there, or without the kernel's module, /proc gives all but the counters.
pub struct Diag(Option<netlink_sys::Socket>);

impl Diag {
    pub fn open(view: &View) -> Self {
        Self(view.inside(|| netlink_sys::Socket::new(NETLINK_SOCK_DIAG)).flatten().ok())
    }

    /// With `live_only`, it leaves out the often very many TIME_WAIT entries.
    pub fn dump(&self, view: &View, live_only: bool) -> Option<Vec<Entry>> {
        let asked = self.0.as_ref().map(|socket| ask(socket, live_only));
        let entries = asked
            .and_then(|asked| asked.inspect_err(|error| log::debug!("sock_diag: {error}")).ok());
        entries.or_else(|| {
            from_proc(view.process.pid).filter(|_| view.process.netns().ok() == Some(view.netns))
        })
    }
}

fn ask(socket: &netlink_sys::Socket, live_only: bool) -> io::Result<Vec<Entry>> {
    // The bit after the states asks for the merely bound sockets that Linux lists from 6.8.
    let left_out = (StateFlags::TIME_WAIT | StateFlags::CLOSE).bits() | 1 << 13;

    let mut entries = Vec::new();
    for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        let states = StateFlags::from_bits_retain(if live_only { !left_out } else { !0 });
        let extensions = ExtensionFlags::INFO | ExtensionFlags::SKMEMINFO;
        let request = InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id };
        netlink::ask(socket, SockDiagMessage::InetRequest(request), true, |answer| {
            if let SockDiagMessage::InetResponse(response) = answer {
                entries.push(entry(&response));
            }
        })?;
    }
    Ok(entries)
}

pub fn from_proc(pid: Pid) -> Option<Vec<Entry>> {
    let process = procfs::process::Process::new(pid.0 as i32).ok()?;
    let lines = process.tcp().ok()?.into_iter().chain(process.tcp6().unwrap_or_default());
    let entry = |line: procfs::net::TcpNetEntry| Entry {
        unread: line.rx_queue,
        unacked: line.tx_queue,
        ..Entry::new(
            tcp_state(line.state.to_u8()),
            line.local_address,
            line.remote_address,
            line.inode,
        )
    };
    Some(lines.map(entry).collect())
}

fn entry(response: &InetResponse) -> Entry {
    let (header, id) = (&response.header, &response.header.socket_id);
    let (local, remote) =
        ((id.source_address, id.source_port), (id.destination_address, id.destination_port));
    let mut entry =
        Entry::new(tcp_state(header.state), local.into(), remote.into(), header.inode.into());
    (entry.unread, entry.unacked) = (header.recv_queue, header.send_queue);
    for attribute in &response.nlas {
        match attribute {
            Nla::TcpInfo(bytes) => {
                entry.info = TcpInfo::read_from_prefix(bytes).ok().map(|(info, _)| info)
            }
            Nla::MemInfo(memory) => entry.drops = memory.drops,
            _ => {}
        }
    }
    entry
}
