//! Files as one of the job's processes finds them, such as its nccl.conf.
//!
//! The user chooses what lies at each path, and a home folder may hang. So each access has a thread
//! of its own, with the user's rights and a time limit.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};

use super::proc::{Handle, path_of};

const LARGEST_FILE: u64 = 16 << 20;
const PATIENCE: Duration = Duration::from_secs(1);
const MOST_HUNG: usize = 64;

/// The paths at which a thread has outstayed [`PATIENCE`], and is still waiting.
static HUNG: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// A process's root folder, and its real user: a setuid program's settings are still its caller's.
#[derive(Clone)]
pub struct Root {
    dir: Arc<File>,
    uid: Uid,
    gid: Gid,
    groups: Vec<libc::gid_t>,
}

impl Root {
    pub fn of(process: &Handle) -> io::Result<Self> {
        let status = process.status().ok_or(io::ErrorKind::NotFound)?;
        let dir =
            File::options().read(true).custom_flags(libc::O_PATH).open(process.path("root"))?;
        Ok(Self {
            dir: dir.into(),
            uid: status.ruid.into(),
            gid: status.rgid.into(),
            groups: status.groups,
        })
    }

    /// The user's home folder according to the /etc/passwd in it.
    pub fn home(&self) -> Option<String> {
        let uid = self.uid.to_string();
        self.read("/etc/passwd")?.lines().find_map(|line| {
            match line.split(':').collect::<Vec<_>>()[..] {
                [_, _, id, _, _, home, _] if id == uid => Some(home.into()),
                _ => None,
            }
        })
    }

    pub fn open(&self, path: &str) -> Option<File> {
        self.access(path, open_plain)
    }

    pub fn read(&self, path: &str) -> Option<String> {
        self.access(path, |place| {
            let mut bytes = Vec::new();
            open_plain(place)?.take(LARGEST_FILE).read_to_end(&mut bytes).ok()?;
            Some(String::from_utf8_lossy(&bytes).into())
        })
    }

    /// The names in a folder, in order.
    pub fn list(&self, path: &str) -> BTreeSet<String> {
        let names = self.access(path, |place| {
            let entries = fs::read_dir(path_of(&place)).ok()?.flatten();
            Some(entries.map(|entry| entry.file_name().to_string_lossy().into()).collect())
        });
        names.unwrap_or_default()
    }

    /// Finds `path` as the process would, and gives `work` what lies there, not yet opened.
    fn access<T: Send + 'static>(&self, path: &str, work: fn(File) -> Option<T>) -> Option<T> {
        if HUNG.lock().is_ok_and(|hung| hung.contains(path) || hung.len() >= MOST_HUNG) {
            return None;
        }
        let (root, own_path, (deliver, result)) = (self.clone(), path.to_owned(), mpsc::channel());
        let thread = std::thread::Builder::new().spawn(move || {
            let how = OpenHow::new()
                .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
                .resolve(ResolveFlag::RESOLVE_IN_ROOT);
            let place = root.lend_rights().then(|| openat2(&*root.dir, &*own_path, how).ok());
            let _ = deliver.send(place.flatten().map(File::from).and_then(work));
            HUNG.lock().map(|mut hung| hung.remove(&own_path)).is_ok()
        });
        thread.ok()?;
        result.recv_timeout(PATIENCE).unwrap_or_else(|_| {
            let mut hung = HUNG.lock().ok()?;
            result.try_recv().unwrap_or_else(|_| {
                log::debug!("{path} does not respond");
                hung.insert(path.into());
                None
            })
        })
    }

    /// Does `work` with the user's rights to files, however long it takes.
    pub fn with_rights<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Option<T> {
        std::thread::scope(|scope| scope.spawn(|| self.lend_rights().then(work)).join().ok()?)
    }

    /// Gives the calling thread the user's rights to files in place of its own.
    fn lend_rights(&self) -> bool {
        // SAFETY: the length is that of the list. libc's wrapper would change every thread.
        unsafe { libc::syscall(libc::SYS_setgroups, self.groups.len(), self.groups.as_ptr()) };
        setfsgid(self.gid);
        setfsuid(self.uid);
        // It returns the previous value, and reports failure in no other way.
        setfsuid(self.uid) == self.uid
    }
}

fn open_plain(place: File) -> Option<File> {
    let metadata = place.metadata().ok()?;
    // The files of /proc, some of which block, have no size.
    (metadata.is_file() && metadata.len() > 0).then(|| File::open(path_of(&place)).ok())?
}
