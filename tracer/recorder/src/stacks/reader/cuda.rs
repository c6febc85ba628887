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
const NEAREST_CALLERS: usize = 4;

struct Code {
    addresses: Range<u64>,
    is_gpus: bool,
}

pub fn is_caller(process: &Handle, stack_pointers: &[Option<u64>]) -> Vec<bool> {
    let code = code(&process.text("maps").unwrap_or_default());
    let Ok(memory) = File::open(process.path("mem")) else { return Vec::new() };
    let at = |pointer: u64| {
        let mut stack = [0; STACK_BYTES];
        memory.read_at(&mut stack, pointer).is_ok_and(|length| is_on(&stack[..length], &code))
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

/// The nearest caller decides, unless two just beyond it say that it is a leftover.
fn is_on(stack: &[u8], code: &[Code]) -> bool {
    // aarch64 may sign a return address in its upper bits.
    let mask = if cfg!(target_arch = "aarch64") { (1 << 48) - 1 } else { u64::MAX };
    let words = stack.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word) & mask);
    let callers = words.filter_map(|word| code.iter().find(|code| code.addresses.contains(&word)));
    let nearest: Vec<_> = callers.take(NEAREST_CALLERS).map(|code| code.is_gpus).collect();
    nearest.first() == Some(&true) || nearest.iter().filter(|is_gpus| **is_gpus).count() >= 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_leftover_address_does_not_decide() {
        let code = code(
            "1000-2000 r-xp 0 0:0 1 /usr/bin/python3\n2000-3000 r-xp 0 0:0 2 /lib/libc.so.6\n\
             3000-4000 r-xp 0 0:0 3 /lib/libcuda.so.570.1\n4000-5000 rw-p 0 0:0 3 /lib/libcuda.so.570.1",
        );
        let (python, libc, cuda, data) = (0x1001_u64, 0x2001, 0x3001, 0x4001);
        for (words, expected) in [
            ([libc, 7, libc, cuda, python], true),
            ([libc, python, cuda, cuda, python], true),
            ([libc, python, cuda, python, python], false),
            ([libc, data, data, python, python], false),
        ] {
            assert_eq!(is_on(words.map(u64::to_ne_bytes).as_flattened(), &code), expected);
        }
    }
}
