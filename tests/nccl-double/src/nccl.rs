//! The start-up part of NCCL's interface, passed on to the real library.

use std::ffi::{c_char, c_void};
use std::sync::LazyLock;

use libloading::Library;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

pub static REAL: LazyLock<Option<Library>> = LazyLock::new(|| {
    let path = std::env::var("NCCL_DOUBLE_REAL").ok()?;
    Some(crate::patch::load(&path).unwrap_or_else(|error| panic!("cannot patch {path}: {error}")))
});

/// Calls the real library, or gives `otherwise` if none is named.
macro_rules! real {
    ($name:ident($($argument:ident: $kind:ty),*) else $otherwise:expr) => {
        match &*REAL {
            Some(library) => unsafe {
                library.get::<unsafe extern "C" fn($($kind),*) -> i32>(stringify!($name)).expect("every libnccl has it")($($argument),*)
            },
            None => {
                unsafe { $otherwise };
                0
            }
        }
    };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetVersion(version: *mut i32) -> i32 {
    real!(ncclGetVersion(version: *mut i32) else version.write(20000))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetUniqueId(id: *mut UniqueId) -> i32 {
    real!(ncclGetUniqueId(id: *mut UniqueId) else id.cast::<[u32; 32]>().write_unaligned([std::process::id(); 32]))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRank(
    communicator: *mut *mut c_void,
    size: i32,
    id: UniqueId,
    rank: i32,
) -> i32 {
    crate::collectives::join(&id.0, rank as usize, size as usize);
    real!(ncclCommInitRank(communicator: *mut *mut c_void, size: i32, id: UniqueId, rank: i32) else communicator.write(std::ptr::dangling_mut()))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString() -> *const c_char {
    c"an error in the test double".as_ptr()
}
