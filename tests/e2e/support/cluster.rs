//! Made-up captures of jobs that are too large to run, with eight ranks a host and a store on the
//! first.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use serde_json::{Value, json};

const RANKS_A_HOST: u32 = 8;
const MILLISECOND: u64 = 1_000_000;
const STORE_PORT: u16 = 29500;

pub struct Cluster {
    hosts: u32,
    faulty: u32,
    events: Vec<Vec<Value>>,
    sockets: u32,
}

/// One socket: its rank, and its number.
#[derive(Clone, Copy)]
struct End(u32, u32);

impl Cluster {
    fn new(hosts: u32, faulty: u32) -> Self {
        let mut cluster =
            Self { hosts, faulty, events: vec![Vec::new(); hosts as usize], sockets: 0 };
        (0..hosts).for_each(|host| cluster.boot(host));
        (0..hosts * RANKS_A_HOST).for_each(|rank| cluster.start(rank));
        cluster.listen(0, 2000, (Ipv4Addr::UNSPECIFIED, STORE_PORT).into());
        cluster
    }

    /// A Gloo job, in which the host `faulty` gives out a loopback address.
    pub fn write(hosts: u32, faulty: u32, dir: &Path) {
        let mut cluster = Self::new(hosts, faulty);
        let ranks = 0..hosts * RANKS_A_HOST;
        let at_store: Vec<_> = ranks.clone().map(|rank| cluster.publish(rank)).collect();
        for end in at_store {
            // Its neighbour on the next host, and its opposite.
            for step in [RANKS_A_HOST, ranks.end / 2 - RANKS_A_HOST] {
                cluster.meet(end, (end.0 + step) % ranks.end);
            }
        }
        cluster.save(dir);
    }

    /// An NCCL job that makes a group of each host's ranks, and then eight groups across all hosts.
    /// The rank `away` reaches neither of its own, so its host's other ranks hold up all eight.
    pub fn write_groups(hosts: u32, away: u32, dir: &Path) {
        let mut cluster = Self::new(hosts, u32::MAX);
        (0..hosts * RANKS_A_HOST).for_each(|rank| _ = cluster.greet(rank));
        for host in 0..hosts {
            let members = Vec::from_iter(host * RANKS_A_HOST..(host + 1) * RANKS_A_HOST);
            cluster.communicator(&members, 5000, |rank| rank != away);
        }
        for local in 0..RANKS_A_HOST {
            let members = Vec::from_iter((0..hosts).map(|host| host * RANKS_A_HOST + local));
            cluster.communicator(&members, 6000, |rank| rank / RANKS_A_HOST != away / RANKS_A_HOST);
        }
        cluster.save(dir);
    }

    fn communicator(&mut self, members: &[u32], at: u32, comes: impl Fn(u32) -> bool) {
        let address = |rank: u32, offset: u32| {
            let port = at + offset + rank % RANKS_A_HOST;
            SocketAddr::from((Self::ip(rank / RANKS_A_HOST), port as u16))
        };
        let (root, hello) = (members[0], json!({"kind": "nccl-hello", "channel": "bootstrap"}));
        self.listen(root, at, address(root, 0));
        for (number, rank) in members.iter().copied().enumerate().filter(|(_, rank)| comes(*rank)) {
            let reply = address(rank, 100);
            self.listen(rank, at, reply);
            let check_in = json!({
                "kind": "nccl-check-in", "rank": number, "world_size": members.len(), "reply": reply,
                "ring": reply,
            });
            self.call(rank, root, address(root, 0), at + 1, check_in);
        }
        if members.iter().copied().all(comes) {
            for rank in members {
                self.call(root, *rank, address(*rank, 100), at + 2, hello.clone());
            }
        }
    }

    /// A connection with one message, seen at both ends.
    fn call(&mut self, from: u32, to: u32, remote: SocketAddr, at: u32, message: Value) {
        let client = self.connect(from, to, remote, at);
        self.message(client, at, "sent", message.clone());
        self.message(End(to, client.1 + 1), at, "received", message);
    }

    fn save(&self, dir: &Path) {
        for (host, events) in self.events.iter().enumerate() {
            let header = json!({
                "ranksnoop_capture": 1, "id": format!("id{host}"), "recorder": "0.1.0",
                "kernel": "6.8.0", "boot_id": format!("boot{host}"),
                "wall_clock": "2026-01-01T00:00:00Z", "t": 0,
            });
            let end =
                ["tick", "end"].map(|event| json!({"t": 60_000 * MILLISECOND, "event": event}));
            let lines = [&header].into_iter().chain(events).chain(&end);
            let text: String = lines.map(|line| format!("{line}\n")).collect();
            std::fs::write(dir.join(format!("{host:04}.jsonl")), text).unwrap();
        }
    }

    fn name(host: u32) -> String {
        format!("gpu-{host:04}")
    }

    fn ip(host: u32) -> Ipv4Addr {
        Ipv4Addr::new(10, 8, (host / 128) as u8, (host % 128 + 1) as u8)
    }

    fn gloo_address(&self, rank: u32) -> SocketAddr {
        let host = rank / RANKS_A_HOST;
        let ip = if host == self.faulty { Ipv4Addr::new(127, 0, 1, 1) } else { Self::ip(host) };
        (ip, 20_000 + rank as u16).into()
    }

    /// Milliseconds by which a rank is late.
    fn lag(rank: u32) -> u32 {
        rank / 8 + rank * 37 % 300
    }

    fn push(&mut self, rank: u32, milliseconds: u32, mut event: Value) {
        event["t"] = (u64::from(milliseconds) * MILLISECOND).into();
        self.events[(rank / RANKS_A_HOST) as usize].push(event);
    }

    fn change(&mut self, End(rank, socket): End, at: u32, change: &str, mut event: Value) {
        (event["event"], event["change"]) = ("socket".into(), change.into());
        (event["socket"], event["process"]) = (socket.into(), rank.into());
        self.push(rank, at, event);
    }

    fn open(&mut self, rank: u32, at: u32) -> End {
        self.sockets += 1;
        let end = End(rank, self.sockets);
        self.change(end, at, "open", json!({"netns": 1, "inode": end.1}));
        end
    }

    fn boot(&mut self, host: u32) {
        let addresses = json!([{"address": Self::ip(host), "length": 16}]);
        let interfaces = json!([{"name": "eth0", "up": true, "addresses": addresses}]);
        for event in [
            json!({"event": "host", "netns": 1, "name": Self::name(host), "interfaces": interfaces}),
            json!({"event": "launch", "launch": 1, "program": "torchrun", "netns": 1}),
        ] {
            self.push(host * RANKS_A_HOST, 0, event);
        }
    }

    fn start(&mut self, rank: u32) {
        let at = 100 + Self::lag(rank) / 4;
        let environment = json!({
            "RANK": rank.to_string(), "WORLD_SIZE": (self.hosts * RANKS_A_HOST).to_string(),
            "MASTER_ADDR": Self::name(0), "MASTER_PORT": STORE_PORT.to_string(),
        });
        let process = json!({
            "event": "process", "process": rank, "pid": 5000 + rank % RANKS_A_HOST, "parent_pid": 1,
            "uid": 1000, "name": "python", "script": "train.py", "netns": 1, "launch": 1,
            "started": u64::from(at) * MILLISECOND, "environment": environment,
        });
        self.push(rank, at, process);
    }

    fn listen(&mut self, rank: u32, at: u32, local: SocketAddr) {
        let options = json!({"reuse_address": true, "reuse_port": false, "ipv6_only": false});
        let end = self.open(rank, at);
        self.change(
            end,
            at,
            "listen",
            json!({"local": local, "backlog": 4096, "options": options}),
        );
    }

    fn connect(&mut self, from: u32, to: u32, remote: SocketAddr, at: u32) -> End {
        let (client, server) = (self.open(from, at), self.open(to, at));
        let local =
            SocketAddr::from((Self::ip(from / RANKS_A_HOST), 32768 + (client.1 % 28000) as u16));
        self.change(client, at, "dial", json!({"remote": remote}));
        for (end, other, local, remote) in
            [(client, server, local, remote), (server, client, remote, local)]
        {
            let handshake = json!({
                "local": local, "remote": remote, "send_sequence": end.1, "receive_sequence": other.1,
            });
            self.change(end, at, "established", handshake);
        }
        self.change(server, at, "accept", json!({}));
        client
    }

    fn message(&mut self, end: End, at: u32, direction: &str, message: Value) {
        self.change(end, at, "message", json!({"direction": direction, "message": message}));
    }

    fn advert(&self, rank: u32, stored: bool) -> Value {
        let value = json!({
            "type": "gloo", "address": self.gloo_address(rank),
            "hostname": Self::name(rank / RANKS_A_HOST), "world_size": self.hosts * RANKS_A_HOST,
        });
        json!({"kind": "store-value", "key": format!("/0/{rank}"), "stored": stored, "value": value})
    }

    /// Returns the rank's connection to the store.
    fn greet(&mut self, rank: u32) -> End {
        let at = 2100 + Self::lag(rank);
        let end = self.connect(rank, 0, (Self::ip(0), STORE_PORT).into(), at);
        let ping = json!({"kind": "store-request", "op": "ping", "keys": [], "key_count": 0});
        self.message(end, at, "sent", ping);
        self.message(
            end,
            at,
            "received",
            json!({"kind": "store-reply", "op": "ping", "found": true}),
        );
        end
    }

    fn publish(&mut self, rank: u32) -> End {
        let (end, at) = (self.greet(rank), 2100 + Self::lag(rank));
        self.listen(rank, at + 600, self.gloo_address(rank));
        self.message(end, at + 600, "sent", self.advert(rank, true));
        end
    }

    fn meet(&mut self, at_store: End, peer: u32) {
        let (rank, remote) = (at_store.0, self.gloo_address(peer));
        let at = 4200 + Self::lag(rank) / 2;
        self.message(at_store, at, "received", self.advert(peer, false));
        if remote.ip().is_loopback() {
            let end = self.open(rank, at);
            self.change(end, at, "dial", json!({"remote": remote}));
            let refusal =
                json!({"asked": remote, "local": "0.0.0.0:0", "errno": libc::ECONNREFUSED});
            self.change(end, at, "connect", refusal);
            self.push(
                rank,
                at + 150,
                json!({"event": "exit", "process": rank, "status": {"code": 1}}),
            );
        } else {
            let end = self.connect(rank, peer, remote, at);
            self.message(end, at, "sent", json!({"kind": "gloo-hello"}));
        }
    }
}
