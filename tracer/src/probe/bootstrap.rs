//! The bootstrap backend: NCCL's start-up exchange, byte for byte, which connects a ring.
//!
//! It is an imitation, and every line that it prints says so. Given `--nccl-lib`, it checks in
//! with that library's real root.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Runtime;

use super::interface;
use super::libnccl::LibNccl;
use super::ring::Ring;
use super::worker::{News, Task, phase, tell};
use crate::team::{Placement, Store};
use ranksnoop_capture::Message;
use ranksnoop_capture::wire::nccl::{self, Dialect};
use ranksnoop_capture::wire::{sockaddr, sockaddr_bytes};
use ranksnoop_recorder::host;

/// The release that is imitated when there is no real root: that of the antivirus report.
const IMITATED: u32 = 22105;
const LONGEST_FRAME: u32 = 4096;

/// One rank's side of the network.
#[derive(Clone, Copy)]
struct Endpoint {
    own: SocketAddr,
    dialect: Dialect,
}

impl Ring {
    pub fn join(task: &Task, store: &mut Store) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (name, own) = own_address()?;
        tell(News::Using(format!(
            "ranksnoop's imitation of NCCL's start-up, not NCCL itself, on {name} ({})",
            own.ip()
        )));
        phase("fetching the root's address");
        if task.placement.rank == 0 {
            let (version, id) = match &task.nccl_lib {
                Some(path) => {
                    let library = LibNccl::load(path)?;
                    tell(News::Using(format!("the real root of {}", library.describe())));
                    (library.version, library.unique_id()?)
                }
                None => (IMITATED, start_root(&runtime, own, task.placement.world_size)?),
            };
            store.put("nccl-version", &version)?;
            store.set("nccl-id", &id)?;
        }
        let version = store.take("nccl-version")?;
        let (dialect, root) = Dialect::of_id(version, &store.get("nccl-id")?)
            .context("the id in the store is damaged")?;
        let (next, previous) =
            runtime.block_on(Endpoint { own, dialect }.join(root, &task.placement))?;
        Ok(Self { runtime, placement: task.placement.clone(), next, previous })
    }
}

/// On the interface that NCCL would choose, with its name.
pub fn own_address() -> Result<(String, SocketAddr)> {
    let (interfaces, variable) = (host::interfaces(), |name| std::env::var(name).ok());
    let wanted = variable("NCCL_SOCKET_IFNAME");
    let (name, ip) = interface::choose(
        &interfaces,
        wanted.as_deref(),
        variable("NCCL_SOCKET_FAMILY").as_deref(),
    )
    .with_context(|| {
        format!(
            "no interface that is up matches NCCL_SOCKET_IFNAME={}. `ip -br addr` lists them",
            wanted.unwrap_or_default()
        )
    })?;
    let address = match ip {
        IpAddr::V6(ip) => {
            SocketAddrV6::new(ip, 0, 0, nix::net::if_::if_nametoindex(name).unwrap_or(0)).into()
        }
        ip => SocketAddr::new(ip, 0),
    };
    Ok((name.into(), address))
}

/// Starts the root, which runs whenever the runtime does, and gives its unique id.
fn start_root(runtime: &Runtime, own: SocketAddr, world_size: u32) -> Result<[u8; 128]> {
    let _inside = runtime.enter();
    let endpoint = Endpoint { own, dialect: Dialect::new(IMITATED, fastrand::u64(..)) };
    let listener = endpoint.listen()?;
    let id = endpoint.dialect.id(listener.local_addr()?);
    runtime.spawn(async move {
        if let Err(error) = endpoint.serve_as_root(listener, world_size).await {
            super::worker::conclude(Err(error.context("the root failed")));
        }
    });
    Ok(id)
}

impl Endpoint {
    fn listen(self) -> Result<TcpListener> {
        let socket = if self.own.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind(self.own).with_context(|| format!("cannot bind {}", self.own.ip()))?;
        Ok(socket.listen(nccl::BACKLOG)?)
    }

    /// Connects and sends the hello and one frame, in the separate sends that NCCL uses.
    async fn call(self, mut address: SocketAddr, frame: &[u8]) -> Result<TcpStream> {
        if let (SocketAddr::V6(address), SocketAddr::V6(own)) = (&mut address, self.own) {
            address.set_scope_id(own.scope_id());
        }
        let mut stream = TcpStream::connect(address)
            .await
            .with_context(|| format!("cannot connect to {address}"))?;
        stream.set_nodelay(true)?;
        for part in self.dialect.opening(frame) {
            stream.write_all(&part).await?;
        }
        Ok(stream)
    }

    /// The next caller that says hello and sends a frame, with all that it sent. Others are dropped.
    async fn answer(self, listener: &TcpListener) -> Result<(TcpStream, Vec<u8>)> {
        let hello = self.dialect.hello().concat();
        loop {
            let (mut stream, _) = listener.accept().await?;
            let read = async {
                let mut heard = vec![0; hello.len()];
                stream.read_exact(&mut heard).await.ok().filter(|_| heard == hello)?;
                let mut frame = vec![
                    0;
                    stream.read_u32_le().await.ok().filter(|length| *length <= LONGEST_FRAME)?
                        as usize
                ];
                stream.read_exact(&mut frame).await.ok().map(|_| frame)
            };
            if let Some(frame) = read.await {
                return Ok((stream, frame));
            }
        }
    }

    async fn serve_as_root(self, listener: TcpListener, world_size: u32) -> Result<()> {
        let mut ranks = std::collections::BTreeMap::new();
        while ranks.len() < world_size as usize {
            let frame = self.answer(&listener).await?.1;
            if let Some(Message::NcclCheckIn { rank, reply, ring, .. }) =
                nccl::frame_body(frame.len() as u32, &frame, true)
            {
                ensure!(
                    ranks.insert(rank, (reply, ring)).is_none(),
                    "two processes checked in as rank {rank}"
                );
            }
        }
        let addresses: Vec<_> = ranks.into_values().collect();
        for (rank, (reply, _)) in addresses.iter().enumerate() {
            let next = addresses[(rank + 1) % addresses.len()].1;
            self.call(*reply, &sockaddr_bytes(next)).await?.shutdown().await?;
        }
        Ok(())
    }

    /// The connections to the next rank and from the previous one.
    async fn join(self, root: SocketAddr, placement: &Placement) -> Result<(TcpStream, TcpStream)> {
        phase("checking in with the root");
        let (ring, reply) = (self.listen()?, self.listen()?);
        let check_in = self.dialect.check_in(
            placement.rank,
            placement.world_size,
            reply.local_addr()?,
            ring.local_addr()?,
        );
        // Send, then close at once: the root may not have accepted yet.
        self.call(root, &check_in).await?.shutdown().await?;
        phase("waiting for the root's reply");
        let next =
            sockaddr(&self.answer(&reply).await?.1).context("the root's reply holds no address")?;
        phase("connecting the ring");
        let own = sockaddr_bytes(ring.local_addr()?);
        let (next, (previous, _)) = tokio::try_join!(self.call(next, &own), self.answer(&ring))?;
        Ok((next, previous))
    }
}
