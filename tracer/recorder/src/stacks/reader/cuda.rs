//! Whether a sleeping thread was put to sleep by a GPU's driver or runtime.
//!
//! Unwinding needs registers that only a stopped thread shows. So this looks for return addresses
//! near the top of the stack, where a few may be left over from earlier calls.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::proc::Handle;

const GPU_LIBRARIES: [&str; 4] = ["libcuda.so", "libcudart", "libamdhip64", "libhsa-runtime64"];
/// Everybody sleeps through these.
const SYSTEM_LIBRARIES: [&str; 7] =
    ["libc.so", "libc-2", "libpthread", "librt", "libstdc++", "ld-", "[vdso]"];
const STACK_BYTES: usize = 4096;
const NEAREST_CALLERS: usize = 8;

struct Code {
    addresses: Range<u64>,
    is_gpus: bool,
}

pub fn is_caller(process: &Handle, stack_pointers: &[Option<u64>]) -> Vec<bool> {
    let code = code(&process.text("maps").unwrap_or_default());
    let Ok(memory) = File::open(process.path("mem")) else { return Vec::new() };
    let follows_call = |address: u64| {
        let mut before = [0; 8];
        memory.read_exact_at(&mut before, address.saturating_sub(8)).is_ok() && ends_in_call(before)
    };
    let at = |pointer: u64| {
        let mut stack = [0; STACK_BYTES];
        memory
            .read_at(&mut stack, pointer)
            .is_ok_and(|length| is_on(&stack[..length], &code, follows_call))
    };
    stack_pointers.iter().map(|pointer| pointer.is_some_and(at)).collect()
}

fn code(maps: &str) -> Vec<Code> {
    let mapping = |line: &str| {
        let (addresses, rest) = line.split_once(' ').filter(|(_, rest)| rest.starts_with("r-x"))?;
        let (start, end) = addresses.split_once('-')?;
        let name =
            rest.split_once('/').map_or(rest.rsplit(' ').next(), |_| rest.rsplit('/').next())?;
        let is_among = |names: &[&str]| names.iter().any(|start| name.starts_with(start));
        let addresses = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        (!is_among(&SYSTEM_LIBRARIES))
            .then(|| Code { addresses, is_gpus: is_among(&GPU_LIBRARIES) })
    };
    maps.lines().filter_map(mapping).collect()
}

/// Any of the nearest callers is enough: to take a wait for a GPU for a lock would blame a victim.
fn is_on(stack: &[u8], code: &[Code], is_return_address: impl Fn(u64) -> bool) -> bool {
    // aarch64 may sign a return address in its upper bits.
    let mask = if cfg!(target_arch = "aarch64") { (1 << 48) - 1 } else { u64::MAX };
    let words = stack.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word) & mask);
    let callers = words.filter_map(|word| {
        code.iter().find(|code| code.addresses.contains(&word) && is_return_address(word))
    });
    callers.take(NEAREST_CALLERS).any(|code| code.is_gpus)
}

/// Whether the last of the instructions in these bytes may be a call.
fn ends_in_call(bytes: [u8; 8]) -> bool {
    if cfg!(target_arch = "aarch64") {
        let last = (u64::from_le_bytes(bytes) >> 32) as u32;
        // BL, or BLR with or without authentication.
        return last >> 26 == 0x25 || last & 0xfeff_f000 == 0xd63f_0000;
    }
    let is_indirect = |length: usize| bytes[8 - length] == 0xff && bytes[9 - length] & 0x38 == 0x10;
    bytes[3] == 0xe8 || [2, 3, 4, 6, 7].into_iter().any(is_indirect)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_return_address_in_the_driver_counts() {
        let code = code(
            "1000-2000 r-xp 0 0:0 1 /usr/bin/python3\n2000-3000 r-xp 0 0:0 2 /lib/libc.so.6\n\
             3000-4000 r-xp 0 0:0 3 /lib/libcuda.so.570\n4000-5000 rw-p 0 0:0 3 /lib/libcuda.so.570",
        );
        let (python, libc, cuda, function, data) = (0x1001_u64, 0x2001, 0x3001, 0x3000, 0x4001);
        for (words, expected) in [
            ([vec![libc; 20], vec![7, python, python, cuda]], true),
            ([vec![python; NEAREST_CALLERS], vec![cuda]], false),
            ([vec![libc], vec![data, function, python]], false),
        ] {
            let stack: Vec<_> = words.concat().into_iter().flat_map(u64::to_ne_bytes).collect();
            assert_eq!(is_on(&stack, &code, |address| address != function), expected);
        }
    }
}
