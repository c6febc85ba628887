//! Which NCCL or RCCL, and what else of note, a process has mapped. Package lists mislead about this.
//!
//! Libraries often lie on a network file system, so a thread of its own does the reading.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use super::elf::Elf;
use super::job_files::Root;
use super::proc::Handle;
use super::settings;
use ranksnoop_capture::{FileSetting, Framework, Libraries, NcclLibrary, ProcessId, Vendor};

/// It follows an N or an R, and from ROCm 6.2 on it is followed by [`SEPARATOR`].
const BANNER: &[u8] = b"CCL version ";
const SEPARATOR: &[u8] = b": ";
/// Each vendor's library, and the one of PyTorch's into which some builds link it statically.
const FILES: [(Vendor, &str, &str); 2] = [
    (Vendor::Nvidia, "libnccl.so", "libtorch_cuda.so"),
    (Vendor::Amd, "librccl.so", "libtorch_hip.so"),
];
const TORCH: &str = "libtorch_cpu.so";
const LONGEST_VERSION: usize = 16;
const PATIENCE: Duration = Duration::from_secs(2);
/// Each holds a descriptor, and they pile up while a library's folder hangs.
const MOST_PENDING: usize = 256;

/// Libraries are loaded on demand, so a process is looked at once on each of these.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Occasion {
    Attached,
    FirstSocket,
    NcclListener,
    BulkTraffic,
}

pub struct Inspection {
    pub libraries: Libraries,
    /// The settings in RCCL's files, which it reads in place of NCCL's.
    pub rccl_conf: Option<BTreeMap<String, FileSetting>>,
}

pub struct Inspector {
    requests: Sender<(ProcessId, Handle)>,
    results: Receiver<(ProcessId, Option<Inspection>)>,
    asked: HashSet<(ProcessId, Occasion)>,
    pending: usize,
}

impl Inspector {
    pub fn start() -> Self {
        let ((requests, inbox), (outbox, results)) = (mpsc::channel(), mpsc::channel());
        std::thread::spawn(move || {
            let mut versions = HashMap::new();
            for (process, handle) in inbox {
                drop(outbox.send((process, inspect(&handle, &mut versions))));
            }
        });
        Self { requests, results, asked: HashSet::new(), pending: 0 }
    }

    pub fn ask(
        &mut self,
        process: ProcessId,
        occasion: Occasion,
        open: impl FnOnce() -> Option<Handle>,
    ) {
        if self.pending < MOST_PENDING
            && self.asked.insert((process, occasion))
            && open().is_some_and(|handle| self.requests.send((process, handle)).is_ok())
        {
            self.pending += 1;
        }
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.asked.retain(|(asked, _)| *asked != process);
    }

    pub fn finished(&mut self, wait: bool) -> Vec<(ProcessId, Inspection)> {
        let patience = if wait { PATIENCE } else { Duration::ZERO };
        let results: Vec<_> =
            (0..self.pending).map_while(|_| self.results.recv_timeout(patience).ok()).collect();
        self.pending -= results.len();
        results.into_iter().filter_map(|(process, found)| Some((process, found?))).collect()
    }
}

pub fn mapped(process: &Handle) -> BTreeSet<String> {
    let maps = process.text("maps").unwrap_or_default();
    maps.lines().filter_map(|line| Some(line[line.find('/')?..].into())).collect()
}

fn is_named(path: &str, start: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with(start))
}

/// How the file names of the libraries that train start.
pub fn training_names() -> impl Iterator<Item = &'static str> {
    let of_frameworks = Framework::LIBRARIES.map(|(start, _)| start);
    FILES.map(|(_, shared, _)| shared).into_iter().chain([TORCH]).chain(of_frameworks)
}

pub fn trains(path: &str) -> bool {
    training_names().any(|start| is_named(path, start))
}

fn framework(path: &str) -> Option<Framework> {
    Framework::of_library(path.rsplit('/').next()?)
}

/// From the file that lies beside PyTorch's extension module.
fn torch_version(root: &Root, paths: &BTreeSet<String>) -> Option<String> {
    let (site, _) = paths.iter().find_map(|path| path.split_once("/torch/_C."))?;
    let text = root.read(&format!("{site}/torch/version.py"))?;
    let (_, quoted) = text.split_once("__version__ = ")?;
    let number = quoted.get(1..)?.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
    Some(number.trim_end_matches('.').into())
        .filter(|_| (1..=LONGEST_VERSION).contains(&number.len()))
}

/// `versions` remembers files by device and inode. `None` if the process has gone.
fn inspect(
    process: &Handle,
    versions: &mut HashMap<(u64, u64), Option<String>>,
) -> Option<Inspection> {
    let (root, paths) =
        (Root::of(process).ok()?, Some(mapped(process)).filter(|paths| !paths.is_empty())?);
    let mut library = |vendor, name| {
        let path = paths.iter().find(|path| is_named(path, name))?;
        let version = root.open(path).and_then(|file| {
            let metadata = file.metadata().ok()?;
            versions
                .entry((metadata.dev(), metadata.ino()))
                .or_insert_with(|| version_in(file))
                .clone()
        });
        Some(NcclLibrary { path: path.clone(), version, vendor })
    };
    let shared = FILES.iter().find_map(|(vendor, shared, _)| library(*vendor, shared));
    let nccl = shared.or_else(|| {
        let within_torch = FILES.iter().find_map(|(vendor, _, torch)| library(*vendor, torch));
        within_torch.filter(|library| library.version.is_some())
    });
    let rccl_conf = match &nccl {
        Some(NcclLibrary { vendor: Vendor::Amd, .. }) => {
            let environ = process.text("environ").unwrap_or_default();
            Some(settings::from_environ(&environ, Some(&root), Vendor::Amd).nccl_conf)
        }
        _ => None,
    };
    let libraries = Libraries {
        nccl,
        torch: paths.iter().any(|path| is_named(path, TORCH)),
        torch_version: torch_version(&root, &paths),
        frameworks: Vec::from_iter(BTreeSet::from_iter(
            paths.iter().filter_map(|path| framework(path)),
        )),
        verbs: paths.iter().any(|path| is_named(path, "libibverbs.so")),
        verbs_device: root.list("/dev/infiniband").iter().any(|name| name.starts_with("uverbs")),
    };
    Some(Inspection { libraries, rccl_conf })
}

/// The number in the banner that every release keeps among its constants.
fn version_in(file: File) -> Option<String> {
    Elf::parse(&file)?.find_constant(BANNER.len() + SEPARATOR.len() + LONGEST_VERSION, |bytes| {
        let number = |at: usize| {
            let text = bytes.get(at + BANNER.len()..)?;
            let text = text.strip_prefix(SEPARATOR).unwrap_or(text).get(..LONGEST_VERSION)?;
            let number = text.split(|byte| !byte.is_ascii_digit() && *byte != b'.').next()?;
            Some(String::from_utf8_lossy(number).into_owned())
                .filter(|number| number.split('.').count() == 3)
        };
        memchr::memmem::find_iter(bytes, BANNER).find_map(number)
    })
}
