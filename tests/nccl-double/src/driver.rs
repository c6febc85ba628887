//! A CUDA driver on host memory, with `NCCL_DOUBLE_GPUS` devices. It aborts the process on any
//! access outside an allocation, which is how a wrong count or offset shows.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::Mutex;

const NO_DEVICE: i32 = 100;

static ALLOCATIONS: Mutex<BTreeMap<usize, Vec<u32>>> = Mutex::new(BTreeMap::new());

fn gpus() -> i32 {
    std::env::var("NCCL_DOUBLE_GPUS").map_or(1, |count| count.parse().expect("a number"))
}

/// Other callers' buffers may be anything, and are left alone.
pub fn has_memory() -> bool {
    !ALLOCATIONS.lock().expect("no panic").is_empty()
}

/// The address, once it is certain that `bytes` from there lie within one allocation.
pub fn checked(address: usize, bytes: usize) -> *mut u8 {
    let allocations = ALLOCATIONS.lock().expect("no panic");
    let holds = allocations
        .range(..=address)
        .next_back()
        .is_some_and(|(start, words)| address + bytes <= start + 4 * words.len());
    assert!(holds, "{bytes} bytes at {address:#x} are outside every allocation");
    address as *mut u8
}

crate::nvml::answer!(0; cuCtxSetCurrent);
crate::nvml::answer!(if gpus() == 0 { NO_DEVICE } else { 0 }; cuInit);
crate::nvml::write_out! {
    cuDeviceGetCount(=> count: i32 = gpus());
    cuDevicePrimaryCtxRetain(=> context: usize = 1);
    cuDevicePrimaryCtxGetState(_device, => flags: u32 = 0, active: i32 = 1);
    cuCtxGetCurrent(=> context: usize = 1);
    cuStreamCreate(=> stream: usize = crate::runtime::new_handle());
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGet(device: *mut i32, index: i32) -> i32 {
    assert!(index < gpus());
    unsafe { *device = index };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, length: i32, device: i32) -> i32 {
    unsafe { libc::strncpy(name, format!("Double {device}\0").as_ptr().cast(), length as usize) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAlloc_v2(address: *mut usize, bytes: usize) -> i32 {
    let mut words = vec![0; bytes.div_ceil(4)];
    unsafe { *address = words.as_mut_ptr() as usize };
    ALLOCATIONS.lock().expect("no panic").insert(words.as_ptr() as usize, words);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: usize) -> i32 {
    ALLOCATIONS.lock().expect("no panic").remove(&address).expect("it was allocated");
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: usize, from: *const u8, bytes: usize) -> i32 {
    unsafe { checked(to, bytes).copy_from(from, bytes) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: usize, bytes: usize) -> i32 {
    unsafe { to.copy_from(checked(from, bytes), bytes) };
    0
}
