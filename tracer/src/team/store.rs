//! As much of PyTorch's TCPStore as it takes to meet: set a key, and wait for one.
//!
//! Speaking that protocol lets ranks use the store that torchrun's agent already has on the
//! master port, and makes their traffic the same as a real job's.

use std::io::{self, Write};
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::framing::{GET, GREETING, SET, WAIT, read_array, read_sized, sized};
use super::{Placement, Table};

const RETRY: Duration = Duration::from_millis(200);

enum Link {
    /// The table is in this process.
    Direct(Arc<Table>),
    Tcp(TcpStream),
}

pub struct Store {
    link: Link,
    prefix: String,
    patience: Duration,
}

impl Store {
    pub fn direct(table: Arc<Table>, prefix: &str, patience: Duration) -> Self {
        Self { link: Link::Direct(table), prefix: prefix.into(), patience }
    }

    /// Keeps trying for `patience`, since the master may start later.
    pub fn connect(placement: &Placement, patience: Duration) -> Result<Self> {
        let started = Instant::now();
        loop {
            match Self::greet(placement, patience) {
                Ok(store) => return Ok(store),
                Err(error) if started.elapsed() >= patience => {
                    return Err(error).context(format!(
                        "cannot reach rank 0 at {} port {}",
                        placement.master, placement.port
                    ));
                }
                Err(_) => std::thread::sleep(RETRY),
            }
        }
    }

    fn greet(placement: &Placement, patience: Duration) -> Result<Self> {
        let mut stream = Err(io::ErrorKind::NotFound.into());
        for address in (placement.master.as_str(), placement.port).to_socket_addrs()? {
            stream = stream.or_else(|_: io::Error| TcpStream::connect_timeout(&address, patience));
        }
        let mut stream = stream?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(patience))?;
        stream.set_write_timeout(Some(patience))?;
        stream.write_all(&GREETING)?;
        // A proxy accepts even while the master is not up, so only an answer shows that it is.
        let mut store =
            Self { link: Link::Tcp(stream), prefix: placement.prefix.clone(), patience };
        let key = format!("arrived/{}", placement.rank);
        store.set(&key, b"here")?;
        ensure!(store.get(&key)? == b"here", "the store's answer was altered on its way");
        Ok(store)
    }

    /// This end's address and the store's, unless the table is in this process.
    pub fn endpoints(&self) -> Option<(IpAddr, IpAddr)> {
        let Link::Tcp(stream) = &self.link else { return None };
        Some((stream.local_addr().ok()?.ip(), stream.peer_addr().ok()?.ip()))
    }

    fn key(&self, key: &str) -> Vec<u8> {
        format!("/{}/{key}", self.prefix).into()
    }

    pub fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let key = self.key(key);
        match &mut self.link {
            Link::Direct(table) => table.set(key, value.into()),
            Link::Tcp(stream) => stream
                .write_all(&[vec![SET], sized(&key), sized(value)].concat())
                .context("lost the connection to the store")?,
        }
        Ok(())
    }

    /// Waits until somebody has set the key.
    pub fn get(&mut self, name: &str) -> Result<Vec<u8>> {
        let key = self.key(name);
        let over_tcp = |stream: &mut TcpStream| {
            stream.write_all(&[&[WAIT][..], &1u64.to_le_bytes(), &sized(&key)].concat())?;
            read_array::<1>(stream)?;
            stream.write_all(&[vec![GET], sized(&key)].concat())?;
            read_sized(stream)
        };
        let value = match &mut self.link {
            Link::Direct(table) => table.get(&key, self.patience),
            Link::Tcp(stream) => over_tcp(stream),
        };
        value.map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => {
                anyhow::anyhow!("nobody set `{name}` in the store in time")
            }
            _ => anyhow::anyhow!("lost the connection to the store while waiting for `{name}`"),
        })
    }

    pub fn put(&mut self, key: &str, value: &impl serde::Serialize) -> Result<()> {
        self.set(key, &serde_json::to_vec(value)?)
    }

    pub fn take<T: serde::de::DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        serde_json::from_slice(&self.get(key)?)
            .with_context(|| format!("`{key}` in the store is damaged"))
    }

    /// Rank 0 hosts the store, so it stays until the others are done with it.
    pub fn part(mut self, placement: &Placement) -> Result<()> {
        if placement.rank == 0 {
            return (1..placement.world_size)
                .try_for_each(|rank| self.get(&format!("left/{rank}")).map(drop));
        }
        let key = format!("left/{}", placement.rank);
        self.set(&key, b"")?;
        // Waiting for an answer keeps a proxy from dropping the SET. Rank 0 may leave first.
        drop(self.get(&key));
        Ok(())
    }
}
