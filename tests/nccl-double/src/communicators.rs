//! NCCL's functions that make and end communicators.

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_char;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use crate::board::{Board, Cell};
use crate::real::real;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

#[derive(Default)]
pub struct Communicator {
    /// The same on all its ranks.
    name: u64,
    /// The rank and the size, where the caller gave them.
    place: Option<(i32, i32)>,
    board: OnceLock<Board>,
    splits: AtomicU32,
    /// The calls that have been put in a stream.
    pub launched: Mutex<HashMap<Cell, u64>>,
    pub finished_collectives: AtomicU64,
    pub is_aborted: AtomicBool,
}

struct Registry {
    by_handle: BTreeMap<usize, Arc<Communicator>>,
    /// By where the handle will be written, if the call has returned before that.
    unfinished: Vec<(usize, Communicator)>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { by_handle: BTreeMap::new(), unfinished: Vec::new() });

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Registry {
    fn settle(&mut self) {
        let handle = |out: usize| unsafe { *(out as *const usize) };
        for (out, made) in self.unfinished.extract_if(.., |(out, _)| handle(*out) != 0) {
            self.by_handle.insert(handle(out), made.into());
        }
    }
}

/// `status` is the real library's, or `None` if the double must make up a handle.
fn register(status: Option<i32>, out: *mut usize, name: u64, place: Option<(i32, i32)>) -> i32 {
    const IN_PROGRESS: i32 = 7;
    static HANDLES: AtomicUsize = AtomicUsize::new(1);
    if status.is_none() {
        unsafe { *out = HANDLES.fetch_add(1, Relaxed) };
    }
    if let None | Some(0 | IN_PROGRESS) = status {
        let mut registry = REGISTRY.lock().expect("no panic");
        registry
            .unfinished
            .push((out as usize, Communicator { name, place, ..Default::default() }));
        registry.settle();
    }
    status.unwrap_or(0)
}

fn find(handle: usize) -> Arc<Communicator> {
    let mut registry = REGISTRY.lock().expect("no panic");
    registry.settle();
    registry.by_handle.get(&handle).expect("a communicator made through the double").clone()
}

/// The communicator, ready for work.
pub fn open(handle: usize) -> Arc<Communicator> {
    let communicator = find(handle);
    communicator.board.get_or_init(|| {
        let (rank, size) = communicator.place.unwrap_or_else(|| {
            let (mut rank, mut size) = (0, 0);
            let (rank_out, size_out) = (&raw mut rank, &raw mut size);
            real!(ncclCommUserRank(handle: usize, rank_out: *mut i32));
            real!(ncclCommCount(handle: usize, size_out: *mut i32));
            (rank, size)
        });
        Board::open(communicator.name, rank as usize, size as usize)
    });
    communicator
}

impl Communicator {
    pub fn board(&self) -> &Board {
        self.board.get().expect("it was opened")
    }
}

impl UniqueId {
    /// Some releases leave the id's tail unzeroed.
    fn name(&self) -> u64 {
        hash(&self.0[..16])
    }
}

fn new_name() -> [u32; 2] {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    [std::process::id(), COUNT.fetch_add(1, Relaxed)]
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetVersion(version: *mut i32) -> i32 {
    real!(ncclGetVersion(version: *mut i32)).unwrap_or_else(|| {
        unsafe { version.write(20000) };
        0
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetUniqueId(id: *mut UniqueId) -> i32 {
    real!(ncclGetUniqueId(id: *mut UniqueId)).unwrap_or_else(|| {
        unsafe { id.cast::<[[u32; 2]; 16]>().write_unaligned([new_name(); 16]) };
        0
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(out: *mut usize, size: i32, id: UniqueId, rank: i32) -> i32 {
    let status = real!(ncclCommInitRank(out: *mut usize, size: i32, id: UniqueId, rank: i32));
    register(status, out, id.name(), Some((rank, size)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    out: *mut usize,
    size: i32,
    id: UniqueId,
    rank: i32,
    config: usize,
) -> i32 {
    let status = real!(
        ncclCommInitRankConfig(out: *mut usize, size: i32, id: UniqueId, rank: i32, config: usize)
    );
    register(status, out, id.name(), Some((rank, size)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankScalable(
    out: *mut usize,
    size: i32,
    rank: i32,
    roots: i32,
    ids: &UniqueId,
    config: usize,
) -> i32 {
    let status = real!(ncclCommInitRankScalable(
        out: *mut usize, size: i32, rank: i32, roots: i32, ids: &UniqueId, config: usize
    ));
    register(status, out, ids.name(), Some((rank, size)))
}

/// The real library sees one device, so it makes only one.
#[unsafe(no_mangle)]
extern "C" fn ncclCommInitAll(out: *mut usize, size: i32, devices: usize) -> i32 {
    let status = real!(ncclCommInitAll(out: *mut usize, size: i32, devices: usize));
    let name = hash(new_name());
    let each = |rank| register(status, out.wrapping_add(rank as usize), name, Some((rank, size)));
    (0..size).map(each).max().unwrap_or(0)
}

/// It needs the real library, which also makes it wait for the parent's other ranks.
#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(
    parent: usize,
    colour: i32,
    key: i32,
    out: *mut usize,
    config: usize,
) -> i32 {
    let whole = find(parent);
    let name = hash((whole.name, whole.splits.fetch_add(1, Relaxed), colour));
    let status =
        real!(ncclCommSplit(parent: usize, colour: i32, key: i32, out: *mut usize, config: usize));
    let status = status.expect("NCCL_DOUBLE_REAL");
    if colour < 0 { status } else { register(Some(status), out, name, None) }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(handle: usize) -> i32 {
    real!(ncclCommDestroy(handle: usize)).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(handle: usize) -> i32 {
    find(handle).is_aborted.store(true, Relaxed);
    real!(ncclCommAbort(handle: usize)).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString() -> *const c_char {
    c"an error in the test double".as_ptr()
}
