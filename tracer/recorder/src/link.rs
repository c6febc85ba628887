//! JSON lines over a Unix socket, between ranksnoop's own processes.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{UnixCredentials, getsockopt, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn send(mut stream: &UnixStream, messages: &[impl Serialize]) -> io::Result<()> {
    let mut bytes = Vec::new();
    for message in messages {
        serde_json::to_writer(&mut bytes, message)?;
        bytes.push(b'\n');
    }
    stream.write_all(&bytes)
}

/// Calls `deliver` on a new thread with each message, then with `None` when no more will come.
pub fn listen<T: DeserializeOwned>(
    stream: &UnixStream,
    mut deliver: impl FnMut(Option<T>) + Send + 'static,
) -> io::Result<()> {
    listen_in_batches(stream, move |batch| batch.into_iter().for_each(&mut deliver))
}

/// As [`listen`], with all that arrived together in one call, which wakes its receiver only once.
pub fn listen_in_batches<T: DeserializeOwned>(
    stream: &UnixStream,
    mut deliver: impl FnMut(Vec<Option<T>>) + Send + 'static,
) -> io::Result<()> {
    let mut reader = BufReader::with_capacity(64 << 10, stream.try_clone()?);
    std::thread::Builder::new().spawn(move || {
        let (mut line, mut batch) = (String::new(), Vec::new());
        while reader.read_line(&mut line).is_ok()
            && let Ok(message) = serde_json::from_str(&line)
        {
            line.clear();
            batch.push(Some(message));
            if memchr::memchr(b'\n', reader.buffer()).is_none() {
                deliver(std::mem::take(&mut batch));
            }
        }
        batch.push(None);
        deliver(batch);
    })?;
    Ok(())
}

pub fn peer(stream: &UnixStream) -> io::Result<UnixCredentials> {
    Ok(getsockopt(stream, sockopt::PeerCredentials)?)
}
