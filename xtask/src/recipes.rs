//! What tests/e2e/recipes needs: the .deb, a guest's disk to install it on, and a base image.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::guest::{self, Flavour};
use crate::{dist, install};

/// Its C library must be no older than this machine's, which the .deb's binary is linked to.
const SUITE: &str = "trixie";
const NODE: &[&str] = &[
    "apparmor",
    "containerd",
    "containernetworking-plugins",
    "dbus",
    "iproute2",
    "iptables",
    "kmod",
    "nftables",
    "passwd",
    "podman",
    "python3-minimal",
    "runc",
    "systemd-sysv",
    "udev",
];

/// The tests' binary must have been built.
pub fn provide(sh: &Shell) -> Result<()> {
    install::debian(sh, &["binutils", "buildah", "e2fsprogs", "mmdebstrap"])?;
    sh.set_var("RANKSNOOP_TEST_NODE_DISK", disk(sh)?);
    sh.set_var("RANKSNOOP_TEST_NODE_KERNEL", guest::kernel(sh, SUITE, Flavour::Amd64)?);
    sh.set_var("RANKSNOOP_TEST_BASE_IMAGE", base_image(sh)?);
    sh.set_var("RANKSNOOP_TEST_DEB", deb(sh)?);
    Ok(())
}

fn deb(sh: &Shell) -> Result<PathBuf> {
    sh.remove_path("target/debug/dist")?;
    let folder = sh.create_dir("target/debug/dist")?;
    // An emulated processor has to unpack it.
    let _lightly = sh.push_env("DPKG_DEB_COMPRESSOR_LEVEL", "0");
    let binary = folder.join("ranksnoop");
    cmd!(sh, "strip -o {binary} target/debug/ranksnoop").run()?;
    dist::deb(sh, &binary, &folder)
}

/// An ext4 image of Debian with systemd and two container runtimes.
fn disk(sh: &Shell) -> Result<PathBuf> {
    let dir = install::once(sh, &format!("node-{SUITE}"), |dir| {
        let (root, sudo) = (sh.create_dir(dir)?.join("root"), install::sudo()?);
        let made = bootstrap(sh, NODE, &[], &root).and_then(|()| {
            Ok(cmd!(sh, "env {sudo...} /sbin/mkfs.ext4 -q -d {root} {dir}/disk 4G").run()?)
        });
        cmd!(sh, "env {sudo...} rm -rf --one-file-system {root}").run()?;
        made
    })?;
    Ok(dir.join("disk"))
}

/// The files of a minimal Debian with Python. Tests have no network, so its apt's only source is a
/// folder in it, with the packages that the Containerfile asks for.
fn base_image(sh: &Shell) -> Result<PathBuf> {
    const OFFLINE: &str = "--customize-hook=chroot \"$1\" sh -ec '
        mkdir -p /srv/debs/partial; cd /srv/debs
        apt-get -qq install --download-only --no-install-recommends \
            -o Dir::Cache::Archives=/srv/debs iptables nftables
        for deb in *.deb; do
            dpkg-deb --field $deb
            echo Filename: ./$deb; echo Size: $(wc -c <$deb)
            echo SHA256: $(sha256sum <$deb | cut -c-64); echo
        done >Packages
        echo deb [trusted=yes] file:/srv/debs ./ >/etc/apt/sources.list'";
    let dir = install::once(sh, &format!("base-image-{SUITE}"), |dir| {
        bootstrap(
            sh,
            &["passwd", "python3-minimal"],
            &[OFFLINE],
            &sh.create_dir(dir)?.join("base.tar"),
        )
    })?;
    Ok(dir.join("base.tar"))
}

/// No service is started. Without /sys, no package's script can load an AppArmor profile here.
fn bootstrap(sh: &Shell, packages: &[&str], options: &[&str], target: &Path) -> Result<()> {
    let (sudo, mirror, packages) = (install::sudo()?, guest::mirror(sh)?, packages.join(","));
    let unread =
        ["doc", "locale", "man"].map(|kind| format!("--dpkgopt=path-exclude=/usr/share/{kind}/*"));
    cmd!(sh, "env {sudo...} unshare --mount --uts mmdebstrap --quiet --variant=apt")
        .args(["--skip=chroot/mount/sys", &format!("--include={packages}")])
        .args(unread)
        .args(options)
        .arg(SUITE)
        .arg(target)
        .arg(format!("deb {mirror} {SUITE} main"))
        .run()?;
    Ok(())
}
