//! Where the ranks of one communicator say how far their GPUs have come: a file of counters.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// Each rank writes only its own cells.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Cell {
    Collectives,
    /// Of the collective with this number. No rank gets more than one ahead, so two are kept.
    Signature(u64),
    SendsTo(usize),
    ReceivesFrom(usize),
}

pub struct Board {
    pub folder: PathBuf,
    pub rank: usize,
    pub size: usize,
    file: File,
}

impl Board {
    pub fn open(name: u64, rank: usize, size: usize) -> Self {
        let folder = std::env::temp_dir().join(format!("collectives-{name:x}"));
        let file = fs::create_dir_all(&folder).and_then(|()| {
            let path = folder.join("board");
            File::options().read(true).write(true).create(true).truncate(false).open(path)
        });
        Self { folder, rank, size, file: file.expect("a writable TMPDIR") }
    }

    fn position(&self, rank: usize, cell: Cell) -> u64 {
        let index = match cell {
            Cell::Collectives => 0,
            Cell::Signature(number) => 1 + number as usize % 2,
            Cell::SendsTo(peer) => 3 + 2 * peer,
            Cell::ReceivesFrom(peer) => 4 + 2 * peer,
        };
        8 * (rank * (3 + 2 * self.size) + index) as u64
    }

    pub fn read(&self, rank: usize, cell: Cell) -> u64 {
        let mut bytes = [0; 8];
        self.file.read_at(&mut bytes, self.position(rank, cell)).expect("a readable board");
        u64::from_ne_bytes(bytes)
    }

    pub fn write(&self, cell: Cell, value: u64) {
        let position = self.position(self.rank, cell);
        self.file.write_all_at(&value.to_ne_bytes(), position).expect("a writable board");
    }
}
