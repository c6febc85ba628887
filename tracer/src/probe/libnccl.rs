//! Finds and loads libnccl.
//!
//! cudarc's own NCCL binding cannot be used: it never tries `libnccl.so.2`, the only name in the
//! wheels, takes no path, and panics when a library or symbol is missing.
//!
//! Without `--nccl-lib`, it looks in the environment of `--python`, `$VIRTUAL_ENV`,
//! `$CONDA_PREFIX`, `~/.local`, `/usr/local` and the system's path.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use libloading::Library;

const FILE: &str = "libnccl.so.2";
const IN_WHEEL: &str = "nvidia/nccl/lib";

pub type UniqueId = [u8; 128];

/// Passed by value, so it must be a struct.
#[repr(C)]
pub struct ByValue(pub UniqueId);

/// `--nccl-lib`: the file, or a folder or environment that holds it.
pub fn named(path: &Path) -> Result<PathBuf> {
    let found = [path.to_owned(), path.join(FILE)]
        .into_iter()
        .chain(within(path))
        .find(|file| file.is_file());
    let found =
        found.with_context(|| format!("--nccl-lib: there is no {FILE} at {}", path.display()))?;
    Ok(std::path::absolute(found)?)
}

/// The library that training with `python` would load: its environment's, else the system's.
pub fn find(python: &Path) -> PathBuf {
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|dir| dir.join(python))
        .find(|file| file.is_file());
    let python = if python.components().count() > 1 { Some(python.to_owned()) } else { on_path };
    let own = python.and_then(|python| Some(python.parent()?.parent()?.to_owned()));
    let active =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let shared =
        env::home_dir().map(|home| home.join(".local")).into_iter().chain(["/usr/local".into()]);
    let mut candidates =
        own.into_iter().chain(active).chain(shared).flat_map(|prefix| within(&prefix));
    candidates.find(|file| file.is_file()).unwrap_or(FILE.into())
}

/// Where pip and conda put it under an environment's prefix.
fn within(prefix: &Path) -> Vec<PathBuf> {
    let folders = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let pythons =
        folders.filter(|folder| folder.file_name().to_string_lossy().starts_with("python3"));
    let wheels = pythons.flat_map(|folder| {
        ["site-packages", "dist-packages"]
            .map(|packages| folder.path().join(packages).join(IN_WHEEL))
    });
    wheels.chain([prefix.join("lib")]).map(|folder| folder.join(FILE)).collect()
}

pub struct LibNccl {
    /// Never unloaded: its threads outlive any handle.
    library: &'static Library,
    /// As `ncclGetVersion` gives it from 2.9: 22105 for 2.21.5.
    pub version: u32,
    path: String,
}

impl LibNccl {
    pub fn load(path: &Path) -> Result<Self> {
        // SAFETY: loading runs the initialisers of a library that the user trains with or named.
        let library = unsafe { Library::new(path) }.map_err(|error| {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            anyhow!("cannot load NCCL ({cause}). Activate the training environment, or name {FILE} with --nccl-lib")
        })?;
        let mut loaded = Self {
            library: Box::leak(library.into()),
            version: 0,
            path: path.display().to_string(),
        };
        let get_version: unsafe extern "C" fn(*mut u32) -> c_int =
            loaded.function("ncclGetVersion")?;
        let mut version = 0;
        // SAFETY: the signature is NCCL's, and the pointer is to a live local.
        loaded.check("ncclGetVersion", unsafe { get_version(&raw mut version) })?;
        loaded.version =
            if version < 10_000 { version / 1000 * 10_000 + version % 1000 } else { version };
        if path.is_relative() {
            loaded.path = file_of(get_version as *const c_void).unwrap_or(loaded.path);
        }
        Ok(loaded)
    }

    pub fn describe(&self) -> String {
        let version = self.version;
        format!(
            "NCCL {}.{}.{} from {}",
            version / 10_000,
            version / 100 % 100,
            version % 100,
            self.path
        )
    }

    /// `F` must be the function's type in nccl.h. Calling it is what is unsafe.
    pub fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: only the address is taken, and the library is never unloaded.
        let symbol = unsafe { self.library.get::<F>(name) };
        Ok(*symbol.map_err(|_| {
            anyhow!("{} is not NCCL: it has no {name}. Name {FILE} with --nccl-lib", self.path)
        })?)
    }

    pub fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let describe: unsafe extern "C" fn(c_int) -> *const c_char =
            self.function("ncclGetErrorString")?;
        // SAFETY: NCCL returns a static string for every number.
        let text = unsafe { CStr::from_ptr(describe(status)) };
        bail!("{call} returned {status}, {}", text.to_string_lossy())
    }

    /// Starts a bootstrap root in this process. It needs no GPU.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let get: unsafe extern "C" fn(*mut UniqueId) -> c_int = self.function("ncclGetUniqueId")?;
        let mut id = [0; 128];
        // SAFETY: the signature is NCCL's, and the pointer is to a live local of the right size.
        self.check("ncclGetUniqueId", unsafe { get(&raw mut id) })?;
        ensure!(id != [0; 128], "ncclGetUniqueId gave an empty id");
        Ok(id)
    }
}

/// The file that the loader took a function from.
fn file_of(address: *const c_void) -> Option<String> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: dladdr fills `info` when it succeeds, with a name that lives as long as the library.
    unsafe {
        (libc::dladdr(address, info.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(info.assume_init().dli_fname).to_string_lossy().into())
    }
}
