//! The files and namespaces that a process has, found anew each time that they are needed.
//!
//! An open root folder would keep a chroot or a container's mounts busy after the job has ended.
//! So nothing is held. Once the process has gone, another with the same files stands in for it.

use super::job_files::Root;
use super::proc::{self, Handle};
use super::task::{FileTree, Task};
use ranksnoop_capture::{Netns, Pid};

#[derive(Clone)]
pub struct Viewpoint {
    pid: Pid,
    /// In clock ticks since boot.
    started: u64,
    pub uid: u32,
    gid: u32,
    netns: Netns,
    file_tree: Option<FileTree>,
    /// Nearest first. Each pid may be another process's by now.
    ancestors: Vec<Pid>,
}

impl Viewpoint {
    pub fn of(task: &Task, ancestors: Vec<Pid>) -> Self {
        let Task { uid, gid, netns, file_tree, .. } = *task;
        let (pid, started) = (Pid(task.pid), proc::ticks(task.started));
        Self { pid, started, uid, gid, netns, file_tree, ancestors }
    }

    /// The process itself, unless it has ended.
    pub fn process(&self) -> Option<Handle> {
        Handle::started_at(self.pid, self.started).filter(|process| process.netns().is_ok())
    }

    /// Asks the process or, once that has ended, an ancestor in the same container.
    pub fn ask_relative<T>(&self, ask: impl Fn(&Handle) -> Option<T>) -> Option<T> {
        self.process().into_iter().chain(self.stand_ins(&self.ancestors)).find_map(|one| ask(&one))
    }

    /// The same, or else the recorder if that is in the same container.
    pub fn ask_neighbour<T>(&self, ask: impl Fn(&Handle) -> Option<T>) -> Option<T> {
        let recorder = [Pid(std::process::id())];
        self.ask_relative(&ask).or_else(|| self.stand_ins(&recorder).find_map(|one| ask(&one)))
    }

    /// This may wait for the file system of the root folder.
    pub fn root(&self) -> Option<Root> {
        self.process().and_then(|process| Root::of(&process).ok()).or_else(|| {
            self.ask_neighbour(|other| {
                let twin = Some(other).filter(|other| FileTree::of(other) == self.file_tree)?;
                Root::through(twin, self.uid, self.gid, Vec::new()).ok()
            })
        })
    }

    fn stand_ins(&self, pids: &[Pid]) -> impl Iterator<Item = Handle> {
        let own = self.file_tree.map(|tree| (tree.mounts, self.netns));
        pids.iter().filter_map(|pid| Handle::open(*pid)).filter(move |other| {
            own.is_some() && other.namespace("mnt").ok().zip(other.netns().ok()) == own
        })
    }
}
