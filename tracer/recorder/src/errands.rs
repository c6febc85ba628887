//! Work that a traced process can hold up, done away from the loop that serves everybody.
//!
//! A process's files may lie in a folder that hangs, and its /proc files wait for its memory lock.
//! So each user has a queue of their own, which gets another thread whenever it stops moving.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::sys::eventfd::{EfdFlags, EventFd};

/// A queue whose threads have taken no errand for this long gets another.
const STUCK: Duration = Duration::from_millis(10);
const MOST_THREADS_OF_A_USER: usize = 256;

type Errand<T> = Box<dyn FnOnce() -> T + Send>;

struct Queue<T> {
    waiting: VecDeque<Errand<T>>,
    threads: usize,
    moved: Instant,
}

struct Shared<T> {
    /// By uid.
    queues: Mutex<HashMap<u32, Queue<T>>>,
    outbox: Sender<T>,
    bell: EventFd,
}

/// Callers keep at most one errand under way for each process, which bounds the queues.
pub struct Errands<T> {
    shared: Arc<Shared<T>>,
    results: Receiver<T>,
    under_way: usize,
    /// When an errand was last given, or a result taken.
    active: Instant,
}

impl<T: Send + 'static> Errands<T> {
    pub fn new() -> nix::Result<Self> {
        let (outbox, results) = mpsc::channel();
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let shared = Arc::new(Shared { queues: Mutex::default(), outbox, bell });
        Ok(Self { shared, results, under_way: 0, active: Instant::now() })
    }

    pub fn start(&mut self, uid: u32, errand: impl FnOnce() -> T + Send + 'static) {
        let new = || Queue { waiting: VecDeque::new(), threads: 0, moved: Instant::now() };
        self.shared.queues().entry(uid).or_insert_with(new).waiting.push_back(Box::new(errand));
        (self.under_way, self.active) = (self.under_way + 1, Instant::now());
        self.add_threads();
    }

    /// It can be read when a result has come.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.shared.bell.as_fd()
    }

    /// A result, waited for until nothing has happened for `patience`. So an errand that hangs
    /// costs that wait only once. This must be called often, since it also tends the queues.
    pub fn next(&mut self, patience: Duration) -> Option<T> {
        while self.under_way > 0 {
            self.add_threads();
            let _ = self.shared.bell.read();
            let wait = patience.saturating_sub(self.active.elapsed()).min(STUCK);
            if let Ok(result) = self.results.recv_timeout(wait) {
                (self.under_way, self.active) = (self.under_way - 1, Instant::now());
                return Some(result);
            }
            if wait.is_zero() {
                return None;
            }
        }
        // The last result is sent before its ring.
        let _ = self.shared.bell.read();
        None
    }

    fn add_threads(&self) {
        for (&uid, queue) in self.shared.queues().iter_mut() {
            let is_stuck = queue.threads == 0 || queue.moved.elapsed() >= STUCK;
            if is_stuck && !queue.waiting.is_empty() && queue.threads < MOST_THREADS_OF_A_USER {
                let shared = self.shared.clone();
                let thread = std::thread::Builder::new().spawn(move || shared.serve(uid));
                queue.threads += usize::from(thread.is_ok());
                queue.moved = Instant::now();
            }
        }
    }
}

impl<T> Shared<T> {
    fn queues(&self) -> MutexGuard<'_, HashMap<u32, Queue<T>>> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, uid: u32) {
        while let Some(errand) = self.take(uid) {
            let _ = self.outbox.send(errand());
            let _ = self.bell.write(1);
        }
    }

    /// With none left, the calling thread no longer counts.
    fn take(&self, uid: u32) -> Option<Errand<T>> {
        let mut queues = self.queues();
        let queue = queues.get_mut(&uid)?;
        let errand = queue.waiting.pop_front();
        queue.moved = Instant::now();
        queue.threads -= usize::from(errand.is_none());
        if queue.threads == 0 {
            queues.remove(&uid);
        }
        errand
    }
}

#[cfg(test)]
mod tests {
    use std::sync::RwLock;

    use super::*;

    const LONG: Duration = Duration::from_secs(120);

    #[test]
    fn an_errand_that_hangs_holds_up_no_other() {
        let (mut errands, gate) = (Errands::new().unwrap(), Arc::new(RwLock::new(())));
        let closed = gate.write().unwrap();
        let mut hang = |uid, count| {
            for gate in vec![gate.clone(); count] {
                errands.start(uid, move || gate.read().map(|_| "hung").unwrap());
            }
        };
        hang(1, MOST_THREADS_OF_A_USER + 1);
        hang(2, 3);
        errands.start(2, || "behind its user's own");
        assert_eq!(errands.next(LONG), Some("behind its user's own"));
        assert_eq!(errands.next(Duration::ZERO), None);

        drop(closed);
        let rest = std::iter::from_fn(|| errands.next(LONG));
        assert_eq!(rest.count(), MOST_THREADS_OF_A_USER + 4);
    }
}
