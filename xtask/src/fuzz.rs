//! Runs the targets in fuzz/ under cargo-fuzz, starting from the stored captures.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::install;

const CARGO_FUZZ: &str = "0.13.2";
const DIR: &str = "target/fuzz";
/// An input that takes longer, or more memory, counts as a failure.
const LIMITS: &[&str] = &["-timeout=10", "-rss_limit_mb=2048"];

#[derive(Clone, Copy, ValueEnum)]
pub enum Target {
    /// The decoders of what passes on sockets
    Wire,
    /// The capture reader
    Reader,
    /// From captures to each form of report
    Report,
}

impl Target {
    fn name(self) -> &'static str {
        match self {
            Self::Wire => "wire",
            Self::Reader => "reader",
            Self::Report => "report",
        }
    }

    fn options(self) -> &'static [&'static str] {
        match self {
            Self::Wire => &["-dict=fuzz/wire.dict", "-max_len=4096"],
            Self::Reader => &["-max_len=16384"],
            // The stored runs differ in size by far, and the small ones give more tries.
            Self::Report => &["-max_len=1048576", "-entropic_scale_per_exec_time=1"],
        }
    }

    /// Adds to `corpus` what this target can learn from the captures of one run.
    fn seed(self, sh: &Shell, captures: &[PathBuf], corpus: &Path, run: usize) -> Result<()> {
        let unpacked = |files: &[PathBuf]| cmd!(sh, "zstd -dcq {files...}").read();
        match self {
            // A capture holds no payload. The dictionary has the protocols' words.
            Self::Wire => {}
            Self::Reader => {
                for (host, file) in captures.iter().enumerate() {
                    sh.copy_file(file, corpus.join(format!("packed-{run}-{host}")))?;
                    let text = unpacked(std::slice::from_ref(file))?;
                    sh.write_file(corpus.join(format!("plain-{run}-{host}")), text)?;
                }
            }
            Self::Report => {
                sh.write_file(corpus.join(format!("run-{run}")), unpacked(captures)?)?
            }
        }
        Ok(())
    }
}

pub fn run(sh: &Shell, only: Option<Target>, seconds: u32) -> Result<()> {
    install::debian(sh, &["g++", "zstd"])?;
    let tool = install::once(sh, &format!("cargo-fuzz-{CARGO_FUZZ}"), |dir| {
        Ok(cmd!(sh, "cargo install cargo-fuzz@{CARGO_FUZZ} --locked --debug --root {dir}").run()?)
    })?;
    let (runs, dir) = (stored_runs(sh)?, sh.current_dir().join(DIR));
    let mut failed = Vec::new();
    for target in only.as_ref().map_or(Target::value_variants(), std::slice::from_ref) {
        let name = target.name();
        let corpus = sh.create_dir(dir.join("corpus").join(name))?;
        for (run, captures) in runs.iter().enumerate() {
            target.seed(sh, captures, &corpus, run)?;
        }
        // The code under test has no `unsafe`, so a sanitizer would only slow it down.
        let outcome = cmd!(sh, "{tool}/bin/cargo-fuzz run {name} {corpus} --target-dir {dir}")
            .args(["--sanitizer", "none", "--features", "libfuzzer", "--codegen-units", "16"])
            .args(["--", &format!("-max_total_time={seconds}"), "-print_final_stats=1"])
            .args(LIMITS)
            .args(target.options())
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_PROFILE_RELEASE_STRIP", "false")
            .run();
        failed.extend(outcome.is_err().then_some(name));
    }
    ensure!(failed.is_empty(), "{} failed; any inputs are in fuzz/artifacts", failed.join(", "));
    Ok(())
}

/// The files of each run in tests/captures.
fn stored_runs(sh: &Shell) -> Result<Vec<Vec<PathBuf>>> {
    let mut runs = Vec::new();
    for format in sh.read_dir("tests/captures")? {
        for run in sh.read_dir(format)? {
            runs.push(sh.read_dir(run)?);
        }
    }
    Ok(runs)
}
