//! Boots each of Debian's kernels, on both architectures, and runs the guest tests in it.

use std::env;

use anyhow::Result;
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::guest::{self, Flavour};
use crate::{cross, install};

/// Debian 11 has Linux 5.10, Debian 12 has 6.1 and Debian 13 has 6.12.
const KERNELS: &[(&str, Flavour)] = &[
    ("bullseye", Flavour::Amd64),
    ("bookworm", Flavour::Amd64),
    ("trixie", Flavour::Amd64),
    ("bullseye", Flavour::Arm64),
    ("bookworm", Flavour::Arm64),
    ("trixie", Flavour::Arm64),
    ("trixie", Flavour::Arm64LargePages),
];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Architecture {
    #[value(name = "x86-64", alias = "x86_64")]
    X86_64,
    Aarch64,
}

impl Architecture {
    fn of(flavour: Flavour) -> Self {
        if flavour == Flavour::Amd64 { Self::X86_64 } else { Self::Aarch64 }
    }
}

pub fn run(sh: &Shell, only: Option<Architecture>) -> Result<()> {
    let wanted = |architecture| only.is_none_or(|only| only == architecture);
    install::debian(sh, &["cpio", "kmod"])?;
    if wanted(Architecture::X86_64) {
        install::debian(sh, &["busybox-static", "gcc", "iproute2", "nftables", "qemu-system-x86"])?;
    }
    if wanted(Architecture::Aarch64) {
        install::debian(sh, &["qemu-system-arm"])?;
        sh.set_var("RANKSNOOP_TEST_ARM64_USERLAND", guest::arm64_userland(sh)?);
        sh.set_var("RANKSNOOP_TEST_ARM64_BINARY", cross::ranksnoop(sh)?);
    }
    let kernels = KERNELS.iter().filter(|(_, flavour)| wanted(Architecture::of(*flavour)));
    let kernels: Result<Vec<_>> =
        kernels.map(|(suite, flavour)| guest::kernel(sh, suite, *flavour)).collect();
    sh.set_var("RANKSNOOP_TEST_KERNELS", env::join_paths(kernels?)?);
    Ok(cmd!(sh, "cargo test --locked --test e2e -- each_kernel_ --nocapture").run()?)
}
