//! What can be known about tracing without privilege, so that nobody types a password in vain.

use anyhow::{Result, bail};

pub const BTF: &str = "/sys/kernel/btf/vmlinux";
const OLDEST_KERNEL: (u32, u32) = (5, 10);

pub fn kernel_release() -> String {
    let names = nix::sys::utsname::uname();
    names.map_or_else(|_| "unknown".into(), |names| names.release().to_string_lossy().into())
}

/// Its 4.18 has been given most of the eBPF of later kernels.
pub fn is_rhel_8() -> bool {
    kernel_release().contains(".el8")
}

/// The remedy for a failure to trace, if the kernel is too old.
///
/// It only explains a failure and never causes one: vendors backport what is needed.
pub fn old_kernel() -> Option<String> {
    let release = kernel_release();
    let mut numbers = release.split(['.', '-']).map(str::parse::<u32>);
    let version = (numbers.next()?.ok()?, numbers.next()?.ok()?);
    let (major, minor) = OLDEST_KERNEL;
    let or_update = if is_rhel_8() { ", or on RHEL 8's latest kernel" } else { "" };
    (version < OLDEST_KERNEL).then(|| {
        format!(
            "Linux {release} is too old to trace. Record on Linux {major}.{minor} or later{or_update}; \
             `ranksnoop report` works anywhere"
        )
    })
}

pub fn btf() -> Result<()> {
    if std::fs::metadata(BTF).is_ok_and(|file| file.len() > 0) {
        return Ok(());
    }
    bail!(old_kernel().unwrap_or(format!(
        "this kernel does not describe its types: {BTF} is missing. Boot a kernel built with \
         CONFIG_DEBUG_INFO_BTF=y, as those of current distributions are; in a container, mount /sys"
    )))
}
