//! Runs one end of one check. The two ends coordinate through a store, never through the
//! connections under test.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Runtime;

use super::checks::{Act, Check, Shape};
use crate::team::Store;

/// For each act. It allows for one lost SYN, which costs a second.
const DEADLINE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(200);
/// At this much per connection, a root that serves 1,000 ranks in turn loses most of a minute.
const MOST_ADDED_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Client,
    Server(IpAddr),
}

/// What one end saw of one attempt.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Seen {
    problem: Option<String>,
    /// The client's address, as this end has it.
    client: Option<IpAddr>,
    added_delay: Duration,
}

/// Both ends' view of all attempts.
pub struct Tally {
    /// Each attempt's address, and what went wrong.
    pub attempts: Vec<(SocketAddr, Option<String>)>,
    pub added_delay: Option<Duration>,
}

impl Tally {
    pub fn failures(&self) -> usize {
        self.attempts.iter().filter(|(_, problem)| problem.is_some()).count()
    }
}

struct End {
    address: SocketAddr,
    /// `None` for the client.
    listener: Option<Arc<TcpListener>>,
    stream: Option<TcpStream>,
    payload: Arc<[u8]>,
    seen: Seen,
}

pub fn run(check: &Check, role: Role, store: &mut Store) -> Result<Tally> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _inside = runtime.enter();
    let key = |name: &str| format!("{}/{name}", check.id);
    let (mut listeners, mut reserved) = (Vec::new(), Vec::new());
    if let Role::Server(ip) = role {
        let addresses = open_ports(check, ip, &mut listeners, &mut reserved)
            .with_context(|| format!("cannot listen on {ip}"))?;
        store.put(&key("addresses"), &addresses)?;
    }
    let addresses: Vec<SocketAddr> = store.take(&key("addresses"))?;
    let mut dice = fastrand::Rng::with_seed(1);
    let payload: Arc<[u8]> = std::iter::repeat_with(|| dice.u8(..)).take(64 << 10).collect();
    let end = |(index, address): (usize, &SocketAddr)| End {
        address: *address,
        listener: listeners.get(index).or(listeners.first()).cloned(),
        stream: None,
        payload: payload.clone(),
        seen: Seen::default(),
    };
    let mut ends: Vec<_> = addresses.iter().enumerate().map(end).collect();
    let (parts, own, other) = if role == Role::Client {
        (check.client, "client", "server")
    } else {
        (check.server, "server", "client")
    };
    ends = perform(&runtime, check, ends, parts[0], false);
    store.set(&key(&format!("half-way/{own}")), b"")?;
    store.get(&key(&format!("half-way/{other}")))?;
    ends = perform(&runtime, check, ends, parts[1], true);
    let ours: Vec<_> = ends.into_iter().map(|end| end.seen).collect();
    store.put(&key(own), &ours)?;
    let theirs: Vec<Seen> = store.take(&key(other))?;
    let (clients, servers) = if role == Role::Client { (ours, theirs) } else { (theirs, ours) };
    Ok(judge(check, &addresses, clients, servers))
}

fn open_ports(
    check: &Check,
    ip: IpAddr,
    listeners: &mut Vec<Arc<TcpListener>>,
    reserved: &mut Vec<TcpSocket>,
) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = Vec::new();
    for _ in 0..if check.shape == Shape::Burst { 1 } else { check.attempts() } {
        let socket = if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind((ip, 0).into())?;
        addresses.push(socket.local_addr()?);
        match check.shape {
            // Bound, so that it cannot become somebody else's.
            Shape::Closed => reserved.push(socket),
            _ => listeners.push(socket.listen(ranksnoop_capture::wire::nccl::BACKLOG)?.into()),
        }
    }
    Ok(addresses.into_iter().cycle().take(check.attempts()).collect())
}

fn perform(
    runtime: &Runtime,
    check: &Check,
    ends: Vec<End>,
    acts: &'static [Act],
    last: bool,
) -> Vec<End> {
    runtime.block_on(async {
        let mut done = Vec::new();
        let mut running = Vec::new();
        for end in ends {
            let attempt = tokio::spawn(end.perform(acts, last));
            match check.shape {
                Shape::Timed => done.extend(attempt.await),
                _ => running.push(attempt),
            }
        }
        for attempt in running {
            done.extend(attempt.await);
        }
        done
    })
}

impl End {
    async fn perform(mut self, acts: &[Act], last: bool) -> Self {
        let (started, mut handshake) = (Instant::now(), Duration::ZERO);
        for act in acts {
            if self.seen.problem.is_some() {
                break;
            }
            let outcome = tokio::time::timeout(DEADLINE, self.act(*act)).await;
            let end = if self.listener.is_some() { "server" } else { "client" };
            self.seen.problem = match (outcome, act) {
                (Ok(outcome), _) => outcome.err().map(|problem| format!("the {end} {problem}")),
                (Err(_), Act::Open | Act::BeRefused) => {
                    Some(format!("the {end} got no connection and no refusal within {DEADLINE:?}"))
                }
                (Err(_), _) => Some(format!("the {end} was still waiting after {DEADLINE:?}")),
            };
            if *act == Act::Open {
                handshake = started.elapsed();
            }
        }
        // The handshake and one exchange are two round trips of the network itself.
        self.seen.added_delay = started.elapsed().saturating_sub(2 * handshake);
        if last || self.seen.problem.is_some() {
            self.stream = None;
        }
        self
    }

    /// A problem completes a sentence about this end.
    async fn act(&mut self, act: Act) -> Result<(), String> {
        let failed = |error: io::Error| format!("got the error `{}`", error.kind());
        match (act, &mut self.stream) {
            (Act::Open, _) => {
                let (stream, client) = match &self.listener {
                    Some(listener) => listener.accept().await.map_err(failed)?,
                    None => TcpStream::connect(self.address)
                        .await
                        .and_then(|stream| stream.local_addr().map(|own| (stream, own)))
                        .map_err(failed)?,
                };
                stream.set_nodelay(true).map_err(failed)?;
                (self.stream, self.seen.client) = (Some(stream), Some(client.ip()));
            }
            (Act::BeRefused, _) => match TcpStream::connect(self.address).await {
                Ok(_) => return Err("connected, although nothing listens".into()),
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
                Err(error) => return Err(failed(error)),
            },
            (Act::Pause, _) => tokio::time::sleep(PAUSE).await,
            (Act::Close, _) | (_, None) => self.stream = None,
            (Act::Send(length), Some(stream)) => {
                stream.write_all(&self.payload[..length]).await.map_err(failed)?
            }
            (Act::ShutDown, Some(stream)) => stream.shutdown().await.map_err(failed)?,
            (Act::Receive(length), Some(stream)) => {
                let mut bytes = Vec::with_capacity(length);
                stream.take(length as u64).read_to_end(&mut bytes).await.map_err(failed)?;
                if bytes.len() < length {
                    return Err(format!(
                        "received {} of {length} bytes, then end-of-file",
                        bytes.len()
                    ));
                } else if bytes != self.payload[..length] {
                    return Err("received other bytes than were sent".into());
                }
            }
            // Everything has arrived by now, so a reset is as good an end as any.
            (Act::ReceiveEnd, Some(stream)) => {
                if let Ok(1..) = stream.read(&mut [0]).await {
                    return Err("received more bytes than were sent".into());
                }
            }
        }
        Ok(())
    }
}

fn judge(
    check: &Check,
    addresses: &[SocketAddr],
    mut clients: Vec<Seen>,
    mut servers: Vec<Seen>,
) -> Tally {
    let mut delays: Vec<_> =
        clients.iter().filter(|seen| seen.client.is_some()).map(|seen| seen.added_delay).collect();
    delays.sort();
    let added_delay = delays.get(delays.len() / 2).copied().filter(|_| check.shape == Shape::Timed);
    // The median decides, so that one slow attempt on a busy host fails nothing.
    let slow = added_delay.is_some_and(|median| median > MOST_ADDED_DELAY);

    if check.shape == Shape::Burst {
        // Which client a server's attempt served is unknown, so count a failure at both ends once.
        [&mut clients, &mut servers]
            .into_iter()
            .for_each(|end| end.sort_by_key(|seen| seen.problem.is_none()));
    }
    let problem = |(client, server): (Seen, Seen)| match (client.client, server.client) {
        // Lost or altered bytes are other checks' business.
        _ if check.shape == Shape::Timed => {
            let late = slow && client.added_delay > MOST_ADDED_DELAY;
            let unconnected = client.problem.filter(|_| client.client.is_none());
            unconnected.or(late
                .then(|| format!("the first exchange was held up by over {MOST_ADDED_DELAY:?}")))
        }
        (Some(own), Some(seen)) if check.shape == Shape::Addresses && own != seen => {
            Some(format!("the server saw {seen} in place of {own}"))
        }
        (None, _) if check.shape != Shape::Closed => client.problem,
        _ => server.problem.or(client.problem),
    };
    Tally {
        attempts: addresses
            .iter()
            .copied()
            .zip(clients.into_iter().zip(servers).map(problem))
            .collect(),
        added_delay,
    }
}
