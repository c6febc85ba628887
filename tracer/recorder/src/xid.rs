//! The errors that NVIDIA's driver writes to the kernel's log. Nothing else of the log is kept.

use std::collections::HashMap;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use super::namespaces;

/// A broken GPU repeats itself thousands of times a second.
const BETWEEN_REPEATS: Duration = Duration::from_secs(10);
const MOST_RECENT: usize = 64;
const MOST_RECORDS_AT_ONCE: usize = 1024;
const LONGEST_RECORD: usize = 8192;
const LONGEST_ADDRESS: usize = 16;
/// The inode of the pid namespace whose numbers the driver prints.
const FIRST_PID_NAMESPACE: u32 = 0xEFFF_FFFC;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Xid {
    pub device: String,
    pub code: u32,
    pub pid: Option<u32>,
}

pub struct Log {
    file: File,
    shares_pids: bool,
    recent: HashMap<Xid, Instant>,
}

impl Log {
    /// From now on. `None` without the right to read it.
    pub fn open() -> Option<Self> {
        let mut file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").ok()?;
        file.seek(SeekFrom::End(0)).ok()?;
        let shares_pids = namespaces::inode("self", "pid").ok() == Some(FIRST_PID_NAMESPACE);
        Some(Self { file, shares_pids, recent: HashMap::new() })
    }

    pub fn news(&mut self) -> Vec<Xid> {
        self.recent.retain(|_, seen| seen.elapsed() < BETWEEN_REPEATS);
        let (mut news, mut record) = (Vec::new(), [0; LONGEST_RECORD]);
        for _ in 0..MOST_RECORDS_AT_ONCE {
            let length = match self.file.read(&mut record) {
                // Older records were overwritten.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => continue,
                Ok(0) | Err(_) => break,
                Ok(length) => length,
            };
            let Some(xid) = parse(&String::from_utf8_lossy(&record[..length])) else { continue };
            if self.recent.len() < MOST_RECENT && !self.recent.contains_key(&xid) {
                self.recent.insert(xid.clone(), Instant::now());
                news.push(Xid { pid: xid.pid.filter(|_| self.shares_pids), ..xid });
            }
        }
        news
    }
}

fn parse(record: &str) -> Option<Xid> {
    let message = record.lines().next()?.split_once(';')?.1;
    let (place, rest) = message.strip_prefix("NVRM: Xid (")?.split_once("): ")?;
    // The instance of a partitioned GPU follows its address.
    let device = place.trim_start_matches("PCI:").split(' ').next()?;
    let is_address = (1..=LONGEST_ADDRESS).contains(&device.len())
        && device.chars().all(|letter| letter.is_ascii_hexdigit() || ":.".contains(letter));
    let mut fields = rest.split(',').map(str::trim);
    let code = fields.next()?.parse().ok()?;
    let pid = fields.next().and_then(|field| field.strip_prefix("pid=")?.parse().ok());
    is_address.then(|| Xid { device: device.into(), code, pid })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_address_the_code_and_the_pid_are_taken() {
        let xid = |code, pid| Some(Xid { device: "0000:3b:00".into(), code, pid });
        for (message, expected) in [
            ("NVRM: Xid (PCI:0000:3b:00): 31, pid=4711, name=python, Ch 8", xid(31, Some(4711))),
            ("NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU", xid(79, None)),
            ("NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 94, pid=7, Contained", xid(94, Some(7))),
            ("NVRM: Xid (0000:3b:00): 13, 0003 00000000", xid(13, None)),
            ("NVRM: Xid (secret): 13, 0003", None),
            ("audit: name=NVRM: Xid (PCI:0000:3b:00): 79, pid=1", None),
        ] {
            assert_eq!(parse(&format!("4,981,5127,-;{message}\n SUBSYSTEM=pci\n")), expected);
        }
    }
}
