//! The bytes that a host's RDMA ports have moved. No socket shows that traffic.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::job_files::Root;
use super::viewpoint::Viewpoint;

pub const DEVICES: &str = "/sys/class/infiniband";
const BETWEEN_READINGS: Duration = Duration::from_secs(2);
/// Pairs of counters with the bytes in their unit: InfiniBand's and RoCE's, or else EFA's.
const COUNTERS: [([&str; 2], u64); 2] = [
    (["counters/port_xmit_data", "counters/port_rcv_data"], 4),
    (["hw_counters/tx_bytes", "hw_counters/rx_bytes"], 1),
];

#[derive(Default)]
pub struct Counters {
    /// A counter is a question to the card's firmware, so it has a thread.
    reading: Option<JoinHandle<Option<u64>>>,
    started: Option<Instant>,
    bytes: Option<u64>,
}

impl Counters {
    /// The total, if a reading has found that it changed.
    pub fn news(&mut self, viewpoint: &Viewpoint) -> Option<u64> {
        let done = self.reading.take_if(|reading| reading.is_finished());
        if self.reading.is_none() && self.started.is_none_or(|at| at.elapsed() >= BETWEEN_READINGS)
        {
            let viewpoint = viewpoint.clone();
            let read = move || total(&viewpoint.root()?, DEVICES);
            self.reading = std::thread::Builder::new().spawn(read).ok();
            self.started = Some(Instant::now());
        }
        let bytes = done?.join().ok()??;
        (self.bytes.replace(bytes) != Some(bytes)).then_some(bytes)
    }
}

pub struct Port {
    /// As `mlx5_0:1`.
    pub name: String,
    pub folder: String,
}

pub fn ports(root: &Root, devices: &str) -> impl Iterator<Item = Port> {
    root.list(devices).into_iter().flat_map(move |device| {
        let folder = format!("{devices}/{device}/ports");
        root.list(&folder).into_iter().map(move |number| Port {
            name: format!("{device}:{number}"),
            folder: format!("{folder}/{number}"),
        })
    })
}

fn total(root: &Root, devices: &str) -> Option<u64> {
    let of_port = |Port { folder, .. }| {
        let read = |file| root.read(&format!("{folder}/{file}"))?.trim().parse::<u64>().ok();
        COUNTERS.into_iter().find_map(|([sent, received], unit)| {
            Some(read(sent)?.wrapping_add(read(received)?).wrapping_mul(unit))
        })
    };
    ports(root, devices).filter_map(of_port).reduce(u64::wrapping_add)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proc::Handle;
    use ranksnoop_capture::Pid;

    #[test]
    fn ports_add_up_in_bytes_and_none_give_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root::of(&Handle::open(Pid(std::process::id())).unwrap()).unwrap();
        let total = || total(&root, folder.path().to_str().unwrap());
        assert_eq!(total(), None);
        for (file, text) in [
            ("mlx5_0/ports/1/counters/port_xmit_data", "100\n"),
            ("mlx5_0/ports/1/counters/port_rcv_data", "20\n"),
            ("mlx5_0/ports/2/counters/port_xmit_data", "N/A (no PMA)\n"),
            ("efa_0/ports/1/hw_counters/tx_bytes", "3\n"),
            ("efa_0/ports/1/hw_counters/rx_bytes", "4\n"),
        ] {
            let path = folder.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        assert_eq!(total(), Some(487));
    }
}
