//! Keeps probes on the libraries of the job's processes.
//!
//! It races with the job's first call, and a library's folder may hang, so it has its own thread.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, poll};
use ranksnoop_ebpf::{EntryPoint, Notice};
use zerocopy::{FromBytes, FromZeros, transmute};

use super::functions::Family;
use super::mappings::{self, AddressSpace, MappedFile};
use super::plan::{self, Plan, Role};
use super::uprobes::Uprobes;
use crate::client::Client;
use crate::now;
use crate::proc::{self, Handle};
use ranksnoop_capture::{Errno, HostTime, Library, Pid};

const POLL_MILLISECONDS: u8 = 50;
const SWEEP: Duration = Duration::from_secs(1);
/// How often to look at a process whose mappings change under the look.
const ATTEMPTS: usize = 8;
const MOST_PLANS: usize = 8192;
/// These two are of one image, so that it cannot take the room of the others.
const MOST_LIBRARIES: usize = 16;
const MOST_ENTRY_POINTS: usize = 512;

/// One process between two `exec`s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Image(pub u32);

pub enum News {
    /// Told before any call of it is counted. `started` is in clock ticks since boot.
    Began {
        image: Image,
        pid: Pid,
        started: u64,
    },
    Probed {
        image: Image,
        library: Library,
        refused: Option<Errno>,
        at: HostTime,
    },
    Ended(Image, HostTime),
}

pub struct Parts {
    pub uprobes: nix::Result<Uprobes>,
    pub notices: RingBuf<MapData>,
    pub job: aya::maps::HashMap<MapData, u32, u32>,
    pub entry_points: aya::maps::HashMap<MapData, [u64; 2], [u8; size_of::<EntryPoint>()]>,
}

/// Device, inode, size and time of change.
type FileId = (u64, u64, u64, [i64; 2]);

struct Process {
    handle: Handle,
    memory: AddressSpace,
    /// Once it has something to probe.
    image: Option<Image>,
    examined: HashSet<MappedFile>,
    addresses: HashSet<u64>,
    probes: HashMap<(FileId, Family), Vec<OwnedFd>>,
    told: HashSet<(Library, Option<Errno>)>,
}

struct Prober {
    kernel: Parts,
    client: Client,
    processes: HashMap<u32, Process>,
    plans: HashMap<(FileId, Role), Rc<Plan>>,
    images: u32,
    news: Sender<News>,
    /// Closing a probe waits for the kernel, so yet another thread does that.
    discarded: Sender<Vec<OwnedFd>>,
}

/// Takes the processes that were running before the recording. It ends when that sender is dropped.
pub fn start(kernel: Parts, client: Client) -> (Sender<Handle>, Receiver<News>) {
    let ((adopt, adopted), (news, told)) = (mpsc::channel(), mpsc::channel());
    let (discarded, to_close) = mpsc::channel();
    std::thread::spawn(move || to_close.into_iter().for_each(drop));
    std::thread::spawn(move || {
        let (processes, plans) = Default::default();
        Prober { kernel, client, processes, plans, images: 0, news, discarded }.run(&adopted);
    });
    (adopt, told)
}

impl Prober {
    fn run(&mut self, adopted: &Receiver<Handle>) {
        let mut last_sweep = Instant::now();
        loop {
            match adopted.try_recv() {
                Ok(handle) => self.look_at(handle.pid.0, || Some(handle)),
                Err(TryRecvError::Empty) => self.await_notices(),
                Err(TryRecvError::Disconnected) => return,
            }
            if last_sweep.elapsed() >= SWEEP {
                last_sweep = Instant::now();
                let pids: Vec<u32> = self.processes.keys().copied().collect();
                pids.into_iter().for_each(|pid| self.forget_if(pid, Process::has_ended));
            }
        }
    }

    fn await_notices(&mut self) {
        let mut ring = [PollFd::new(self.kernel.notices.as_fd(), PollFlags::POLLIN)];
        // An error is a signal, and means only that the wait is over.
        let _ = poll(&mut ring, POLL_MILLISECONDS);
        let (mut changed, mut replaced) = (HashSet::new(), HashSet::new());
        while let Some(record) = self.kernel.notices.next() {
            if let Ok((Notice { pid, is_exec }, _)) = Notice::read_from_prefix(&record) {
                changed.insert(pid);
                replaced.extend((is_exec != 0).then_some(pid));
            }
        }
        for pid in replaced {
            // A look can overtake this notice, and the new program is then using its probes.
            self.forget_if(pid, |known| !known.memory.is_that_of(&known.handle));
        }
        changed.into_iter().for_each(|pid| self.look_at(pid, || Handle::open(Pid(pid))));
    }

    fn forget_if(&mut self, pid: u32, is_over: fn(&Process) -> bool) {
        let Entry::Occupied(known) = self.processes.entry(pid) else { return };
        if !is_over(known.get()) {
            return;
        }
        let process = known.remove();
        for address in process.addresses {
            let _ = self.kernel.entry_points.remove(&[pid.into(), address]);
        }
        process.probes.into_values().for_each(|probes| drop(self.discarded.send(probes)));
        process.image.into_iter().for_each(|image| drop(self.news.send(News::Ended(image, now()))));
    }

    fn look_at(&mut self, pid: u32, open: impl FnOnce() -> Option<Handle>) {
        self.forget_if(pid, |known| known.memory.is_gone());
        let new = || open().filter(|_| self.kernel.is_in_job(pid)).and_then(Process::new);
        let handle = if self.processes.contains_key(&pid) { None } else { new() };
        let Some(mut process) = handle.or_else(|| self.processes.remove(&pid)) else { return };
        for attempts_left in (0..ATTEMPTS).rev() {
            let failures = self.examine(&mut process);
            if failures.is_empty() {
                break;
            }
            for (file, family, errno) in failures.into_iter().filter(|_| attempts_left == 0) {
                log::debug!("cannot probe {} in pid {pid}: {errno}", file.path);
                process.examined.insert(file);
                family.into_iter().for_each(|family| self.tell(&mut process, family, Some(errno)));
            }
        }
        self.processes.insert(pid, process);
    }

    /// Probes the files that are new or have moved, and gives those for which that failed.
    fn examine(&mut self, process: &mut Process) -> Vec<(MappedFile, Option<Family>, Errno)> {
        let (program, mut failures) = (process.handle.link("exe"), Vec::new());
        let role = |file: &MappedFile| match Role::by_name(&file.path) {
            _ if program.as_ref() == Some(&file.path) => Role::Program,
            named => named.unwrap_or(Role::Other),
        };
        let (old, mut new): (Vec<_>, Vec<_>) =
            process.memory.files().into_iter().partition(|file| process.examined.contains(file));
        process.examined = old.into_iter().collect();
        new.sort_by_cached_key(role);
        for mapped in new {
            let role = role(&mapped);
            let failure = match self.plan(&process.handle, &mapped, role) {
                Ok((file, id, plan)) => plan.iter().find_map(|(family, points)| {
                    let probed = self.probe(process, &mapped, (&file, id), *family, points);
                    Some((Some(*family), probed.err()?))
                }),
                Err(error) => {
                    let family = if let Role::Named(family) = role { Some(family) } else { None };
                    Some((family, Errno(error.raw_os_error().unwrap_or(libc::EIO))))
                }
            };
            match failure {
                Some((family, errno)) => failures.push((mapped, family, errno)),
                None => drop(process.examined.insert(mapped)),
            }
        }
        failures
    }

    fn plan(
        &mut self,
        process: &Handle,
        mapped: &MappedFile,
        role: Role,
    ) -> io::Result<(File, FileId, Rc<Plan>)> {
        let place = mapped.place(process)?;
        let facts = place.metadata()?;
        let id = (facts.dev(), facts.ino(), facts.len(), [facts.mtime(), facts.mtime_nsec()]);
        if let Some(plan) = self.plans.get(&(id, role)) {
            return Ok((place, id, plan.clone()));
        }
        let plan = Rc::new(match facts.is_file() {
            true => plan::of(&mappings::open(&place, process)?, role),
            false => Plan::new(),
        });
        if self.plans.len() >= MOST_PLANS {
            self.plans.clear();
        }
        self.plans.insert((id, role), plan.clone());
        Ok((place, id, plan))
    }

    fn probe(
        &mut self,
        process: &mut Process,
        mapped: &MappedFile,
        (file, id): (&File, FileId),
        family: Family,
        points: &[(u64, EntryPoint)],
    ) -> Result<(), Errno> {
        self.client.check(&process.handle).or(Err(Errno(libc::EPERM)))?;
        let (pid, is_new) = (process.handle.pid, !process.probes.contains_key(&(id, family)));
        if is_new && points.iter().any(|(offset, _)| mapped.addresses(*offset).next().is_none()) {
            return Err(Errno(libc::EFAULT));
        }
        if is_new && process.probes.len() >= MOST_LIBRARIES {
            return Err(Errno(libc::ENOSPC));
        }
        let Image(image) = self.image(process).ok_or(Errno(libc::ESRCH))?;
        let places = points.iter().flat_map(|(offset, point)| {
            mapped.addresses(*offset).map(move |address| (address, *point))
        });
        for (address, point) in [(0, EntryPoint::new_zeroed())].into_iter().chain(places) {
            let value: [u8; size_of::<EntryPoint>()] = transmute!(EntryPoint { image, ..point });
            if process.addresses.len() >= MOST_ENTRY_POINTS
                || self.kernel.entry_points.insert([pid.0.into(), address], value, 0).is_err()
            {
                return Err(Errno(libc::ENOSPC));
            }
            process.addresses.insert(address);
        }
        if is_new {
            let offsets: Vec<u64> = points.iter().map(|(offset, _)| *offset).collect();
            let uprobes = self.kernel.uprobes.as_ref().map_err(|errno| *errno);
            let probes = uprobes.and_then(|uprobes| uprobes.attach(file, &offsets, pid));
            let probes = probes.map_err(|errno| Errno(errno as i32))?;
            // The kernel took the pid, which by then may have been another's.
            process.handle.stat().ok_or(Errno(libc::ESRCH))?;
            process.probes.insert((id, family), probes);
            log::debug!("probed {} functions of {} in pid {pid}", offsets.len(), mapped.path);
            self.tell(process, family, None);
        }
        Ok(())
    }

    fn image(&mut self, process: &mut Process) -> Option<Image> {
        if process.image.is_none() {
            let (pid, started) = (process.handle.pid, process.handle.stat()?.starttime);
            self.images += 1;
            let image = *process.image.insert(Image(self.images));
            self.news.send(News::Began { image, pid, started }).ok()?;
        }
        process.image
    }

    fn tell(&mut self, process: &mut Process, family: Family, refused: Option<Errno>) {
        if let Family::Library(library) = family
            && process.handle.has_running_thread()
            && process.told.insert((library, refused))
            && let Some(image) = self.image(process)
        {
            let _ = self.news.send(News::Probed { image, library, refused, at: now() });
        }
    }
}

impl Process {
    fn new(handle: Handle) -> Option<Self> {
        let memory = AddressSpace::of(&handle)?;
        let (examined, addresses, probes, told) = Default::default();
        Some(Self { handle, memory, image: None, examined, addresses, probes, told })
    }

    /// Unlike a look at its memory, this takes no lock that a hung process could hold.
    fn has_ended(&self) -> bool {
        !self.handle.stat().is_some_and(|stat| proc::is_alive(&stat))
    }
}

impl Parts {
    /// A notice is read some time after it was written, when its pid may be another's.
    fn is_in_job(&self, pid: u32) -> bool {
        self.job.get(&pid, 0).is_ok()
    }
}
