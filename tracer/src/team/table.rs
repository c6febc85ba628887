//! A store's keys and values, and its server.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};

use super::framing::{GET, GREETING, SET, WAIT, read_array, read_sized, sized};

#[derive(Default)]
pub struct Table {
    values: Mutex<HashMap<Vec<u8>, Vec<u8>>>,
    changed: Condvar,
}

impl Table {
    pub fn set(&self, key: Vec<u8>, value: Vec<u8>) {
        self.values.lock().unwrap_or_else(PoisonError::into_inner).insert(key, value);
        self.changed.notify_all();
    }

    pub fn get(&self, key: &[u8], patience: Duration) -> io::Result<Vec<u8>> {
        let values = self.values.lock().unwrap_or_else(PoisonError::into_inner);
        let waited =
            self.changed.wait_timeout_while(values, patience, |values| !values.contains_key(key));
        Ok(waited
            .unwrap_or_else(PoisonError::into_inner)
            .0
            .get(key)
            .ok_or(io::ErrorKind::TimedOut)?
            .clone())
    }

    /// Serves the table on all addresses for the rest of the process's life. Returns the port.
    pub fn serve(self: Arc<Self>, port: u16) -> Result<u16> {
        let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
            .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)));
        let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
        socket2::SockRef::from(&listener).listen(i32::MAX)?;
        let port = listener.local_addr()?.port();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let table = self.clone();
                std::thread::spawn(move || table.answer(client));
            }
        });
        Ok(port)
    }

    fn answer(&self, mut client: TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        if read_array(&mut client)? != GREETING {
            return Ok(());
        }
        loop {
            match read_array(&mut client)? {
                [SET] => self.set(read_sized(&mut client)?, read_sized(&mut client)?),
                [GET] => {
                    let value = self.get(&read_sized(&mut client)?, Duration::ZERO)?;
                    client.write_all(&sized(&value))?;
                }
                [WAIT] => {
                    for _ in 0..u64::from_le_bytes(read_array(&mut client)?) {
                        self.get(&read_sized(&mut client)?, Duration::MAX)?;
                    }
                    client.write_all(&[0])?;
                }
                _ => return Ok(()),
            }
        }
    }
}
