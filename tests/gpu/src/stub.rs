//! The settings with which tests/nccl-double stands in for a GPU.
//!
//! The sockets of such a rehearsal are real, but it cannot check PyTorch's results or the amount of
//! NCCL's data.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

pub struct Stub {
    /// Holds the double under the driver's name.
    folder: TempDir,
    nccl: PathBuf,
    topology: PathBuf,
}

impl Stub {
    pub fn new(double: &Path, nccl: &Path, bundle: &Path) -> Result<Self> {
        let stub = Self {
            folder: tempfile::tempdir()?,
            nccl: nccl.into(),
            topology: bundle.join("topology.xml"),
        };
        let double =
            double.canonicalize().with_context(|| format!("cannot find {}", double.display()))?;
        std::os::unix::fs::symlink(double, stub.double())?;
        Ok(stub)
    }

    pub fn double(&self) -> PathBuf {
        self.folder.path().join("libcuda.so.1")
    }

    pub fn variables(&self) -> Vec<(&'static str, &Path)> {
        let off = ["NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE", "NCCL_NVLS_ENABLE"];
        let mut variables = vec![
            ("LD_LIBRARY_PATH", self.folder.path()),
            // The double's ranks leave their inputs there.
            ("TMPDIR", self.folder.path()),
            ("NCCL_DOUBLE_REAL", &self.nccl),
            ("NCCL_TOPO_FILE", &self.topology),
        ];
        variables.extend(off.map(|name| (name, Path::new("0"))));
        variables
    }

    /// The real library comes first, so that PyTorch calls its collectives and not the double's.
    pub fn preload(&self) -> String {
        format!("LD_PRELOAD={}:{}", self.nccl.display(), self.double().display())
    }
}
