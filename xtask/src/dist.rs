//! Builds the packages, then installs each outside the checkout and runs the demo from it.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::install;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// RHEL 8's. A static binary would run anywhere, but could not load CUDA or NCCL.
const GLIBC: &str = "2.28";
/// zig links against the symbols of any glibc release.
const TOOLS: [&str; 3] = ["cargo-zigbuild==0.24.1", "ziglang==0.15.2", "wheel==0.48.0"];
const LICENCES: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "tracer-ebpf/LICENSE-GPL2"];
const SETTINGS: &str = "etc/default/ranksnoop";
/// What only the .deb has, and where.
const DEB_FILES: &[(&str, &str)] = &[
    ("deploy/systemd/ranksnoop.service", "usr/lib/systemd/system/ranksnoop.service"),
    ("deploy/systemd/ranksnoop.default", SETTINGS),
    ("deploy/prometheus/alerts.yaml", "usr/share/ranksnoop/alerts.yaml"),
];

pub fn build(sh: &Shell) -> Result<()> {
    install::debian(sh, &["iproute2", "nftables"])?;
    let tools = tools(sh)?;
    let binary = compile(sh, &["ranksnoop"])?.join("ranksnoop");

    sh.remove_path("target/dist")?;
    let dist = sh.create_dir("target/dist")?;
    let archive = archive(sh, &binary, &dist)?;
    let deb = deb(sh, &binary, &dist)?;
    let wheel = wheel(sh, &binary, &dist, &tools)?;

    try_out(
        sh,
        "",
        |root| Ok(cmd!(sh, "tar -xf {archive} --strip-components=1 -C {root}").run()?),
    )?;
    try_out(sh, "usr", |root| Ok(cmd!(sh, "dpkg-deb --extract {deb} {root}").run()?))?;
    try_out(sh, "", |root| {
        cmd!(sh, "/usr/bin/python3 -m venv {root}").run()?;
        Ok(cmd!(sh, "{root}/bin/pip install --quiet --no-index {wheel}").run()?)
    })?;

    let _in_dist = sh.push_dir(&dist);
    let names = [&archive, &deb, &wheel].map(|package| package.file_name().unwrap_or_default());
    let sums = cmd!(sh, "sha256sum {names...}").read()?;
    println!("in {}:\n{sums}", dist.display());
    Ok(sh.write_file("SHA256SUMS", sums + "\n")?)
}

fn tools(sh: &Shell) -> Result<PathBuf> {
    Ok(install::venv(sh, &TOOLS.join("-").replace("==", "-"), &TOOLS)?.join("bin"))
}

/// Builds portable binaries of `packages`, of which ranksnoop is one, and gives their folder.
pub fn compile(sh: &Shell, packages: &[&str]) -> Result<PathBuf> {
    install::debian(sh, &["binutils"])?;
    let target = format!("{ARCH}-unknown-linux-gnu");
    let cargo_home = sh.var("CARGO_HOME").or(sh.var("HOME").map(|home| home + "/.cargo"))?;
    cmd!(sh, "cargo zigbuild --locked --release --target-dir target --target {target}.{GLIBC}")
        .args(packages.iter().flat_map(|package| ["--package", package]))
        .env("PATH", format!("{}:{}", tools(sh)?.display(), sh.var("PATH")?))
        // Panic messages would otherwise name the builder's home folder.
        .env("CARGO_ENCODED_RUSTFLAGS", format!("--remap-path-prefix={cargo_home}=cargo"))
        .run()?;
    let folder = sh.current_dir().join(format!("target/{target}/release"));
    check_linkage(&cmd!(sh, "objdump --dynamic-syms {folder}/ranksnoop").read()?)?;
    Ok(folder)
}

/// `symbols` is the binary's dynamic symbol table, as objdump prints it.
fn check_linkage(symbols: &str) -> Result<()> {
    let numbers =
        |version: &str| version.split('.').map(str::parse).collect::<Result<Vec<u32>, _>>().ok();
    let words = || symbols.split(|c: char| c.is_whitespace() || "()".contains(c));
    let newest = words()
        .filter_map(|word| word.strip_prefix("GLIBC_"))
        .max_by_key(|version| numbers(version))
        .context("the binary is not linked to glibc, so it could not load CUDA")?;
    ensure!(
        numbers(newest) <= numbers(GLIBC),
        "the binary needs glibc {newest}, and must run on {GLIBC}. `objdump -T` names the function"
    );
    ensure!(words().any(|word| word == "dlopen"), "the binary has no dlopen to load CUDA with");
    println!("the newest symbol that the binary needs is from glibc {newest}");
    Ok(())
}

/// Fills `prefix` with `bin` and `share`, as every package has them.
fn stage(sh: &Shell, binary: &Path, prefix: &Path) -> Result<()> {
    sh.copy_file(binary, sh.create_dir(prefix.join("bin"))?)?;
    cmd!(sh, "{binary} internal manuals {prefix}/share").run()?;
    let pages = sh.read_dir(prefix.join("share/man/man1"))?;
    cmd!(sh, "gzip -9 --no-name {pages...}").quiet().run()?;
    let docs = sh.create_dir(prefix.join("share/doc/ranksnoop"))?;
    cmd!(sh, "cp -r README.md CHANGELOG.md docs {LICENCES...} {docs}").quiet().run()?;
    // Whatever the builder's umask is.
    Ok(cmd!(sh, "chmod -R u=rwX,go=rX {prefix}").quiet().run()?)
}

fn archive(sh: &Shell, binary: &Path, dist: &Path) -> Result<PathBuf> {
    let (scratch, name) = (sh.create_temp_dir()?, format!("ranksnoop-{VERSION}-{ARCH}-linux"));
    let (root, archive) = (scratch.path(), dist.join(format!("{name}.tar.gz")));
    stage(sh, binary, &root.join(&name))?;
    cmd!(sh, "tar -czf {archive} --owner=root:0 --group=root:0 --sort=name -C {root} {name}")
        .run()?;
    Ok(archive)
}

pub fn deb(sh: &Shell, binary: &Path, dist: &Path) -> Result<PathBuf> {
    let architecture = match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => bail!("ranksnoop does not trace on {other}; build on x86-64 or aarch64"),
    };
    let scratch = sh.create_temp_dir()?;
    let root = scratch.path();
    stage(sh, binary, &root.join("usr"))?;
    for (source, target) in DEB_FILES {
        cmd!(sh, "install -D --mode=644 {source} {root}/{target}").quiet().run()?;
    }
    let usage = cmd!(sh, "du --summarize --apparent-size -k {root}").read()?;
    let control = sh
        .read_file("packaging/deb-control")?
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", architecture)
        .replace("@GLIBC@", GLIBC)
        .replace("@KIBIBYTES@", usage.split('\t').next().unwrap_or_default());
    sh.write_file(root.join("DEBIAN/control"), control)?;
    sh.write_file(root.join("DEBIAN/conffiles"), format!("/{SETTINGS}\n"))?;
    let scripts = sh.read_dir("packaging/deb-scripts")?;
    cmd!(sh, "install --mode=755 {scripts...} {root}/DEBIAN").quiet().run()?;
    cmd!(sh, "chmod -R u=rwX,go=rX {root}").quiet().run()?;
    let deb = dist.join(format!("ranksnoop_{VERSION}_{architecture}.deb"));
    // Ubuntu's dpkg-deb defaults to zstd, which Debian 11 cannot unpack.
    cmd!(sh, "dpkg-deb --root-owner-group -Zxz --build {root} {deb}").run()?;
    Ok(deb)
}

/// The binary is the wheel's script, so no Python stands between a launcher and the job.
fn wheel(sh: &Shell, binary: &Path, dist: &Path, tools: &Path) -> Result<PathBuf> {
    let (scratch, name) = (sh.create_temp_dir()?, format!("ranksnoop-{VERSION}"));
    let root = scratch.path();
    let (data, info) = (root.join(format!("{name}.data")), root.join(format!("{name}.dist-info")));
    stage(sh, binary, &data.join("data"))?;
    cmd!(sh, "mv {data}/data/bin {data}/scripts").quiet().run()?;
    let metadata = sh
        .read_file("packaging/wheel-metadata")?
        .replace("@VERSION@", VERSION)
        .replace("@LICENSE@", env!("CARGO_PKG_LICENSE"));
    sh.write_file(info.join("METADATA"), metadata + &sh.read_file("README.md")?)?;
    let tag = format!("py3-none-manylinux_{}_{ARCH}", GLIBC.replace('.', "_"));
    sh.write_file(
        info.join("WHEEL"),
        format!("Wheel-Version: 1.0\nGenerator: xtask\nRoot-Is-Purelib: false\nTag: {tag}\n"),
    )?;
    cmd!(sh, "{tools}/wheel pack --dest-dir {dist} {root}").run()?;
    Ok(dist.join(format!("{name}-{tag}.whl")))
}

/// `install` fills a throwaway root, in which the package's files lie under `prefix`.
fn try_out(sh: &Shell, prefix: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let root = sh.create_temp_dir()?;
    install(root.path())?;
    let _outside_the_checkout = sh.push_dir(root.path());
    let prefix = root.path().join(prefix);
    for file in ["share/man/man1/ranksnoop.1.gz", "share/bash-completion/completions/ranksnoop"] {
        ensure!(prefix.join(file).exists(), "the package lacks {file}");
    }
    let sudo = install::sudo()?;
    let demo = cmd!(sh, "env {sudo...} unshare --net {prefix}/bin/ranksnoop demo")
        .ignore_status()
        .output()?;
    let [output, errors] = [&demo.stdout, &demo.stderr].map(|text| String::from_utf8_lossy(text));
    ensure!(demo.status.success(), "the installed demo failed:\n{output}{errors}");
    println!("{}", output.lines().last().unwrap_or_default());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check_linkage;

    #[test]
    fn a_new_glibc_or_a_static_binary_is_refused() {
        let refusal = |symbols| check_linkage(symbols).unwrap_err().to_string();
        assert!(check_linkage("(GLIBC_2.3.4) dlopen\n(GLIBC_2.28) statx").is_ok());
        assert!(refusal("(GLIBC_2.9) pipe2\n(GLIBC_2.34) dlopen").contains("needs glibc 2.34"));
        assert!(refusal("(GLIBC_2.9) pipe2").contains("no dlopen"));
        assert!(refusal("no symbols").contains("not linked to glibc"));
    }
}
