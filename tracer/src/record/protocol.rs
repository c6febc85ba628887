//! What the recorder is asked, and what it answers.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::calls::Line;
use crate::capture::{Event, Header, LaunchId, Netns, Pid};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Load the programs. Answered by `Ready`, or by `Refused`, after which it may be asked again.
    Start(Setup),
    /// Record what this process starts from now on. Answered by `Launched`.
    Launch { pid: Pid, program: String },
    /// Record these processes, and those that join them later. Answered by `Attached`.
    Attach(Selection),
    /// Send all that has happened so far. Answered by `Synced`.
    Sync,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Setup {
    pub verbose: bool,
    pub hooks: Hooks,
    /// The size of the kernel's ring buffer, if not the usual.
    pub ring_bytes: Option<u32>,
}

impl Setup {
    pub fn new(hooks: Hooks, verbose: bool) -> Self {
        let ring_bytes =
            std::env::var("RANKSNOOP_RING_BYTES").ok().and_then(|size| size.parse().ok());
        Self { verbose, hooks, ring_bytes }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Hooks {
    /// No eBPF, so it needs no privilege.
    None,
    /// No system calls.
    Light,
    Full,
    /// For `trace`: each call with up to this many of its bytes, and no capture.
    Calls {
        follow_forks: bool,
        bytes: usize,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Selection {
    /// With its descendants.
    Pid(Pid),
    /// Everything in this folder of the cgroup file system.
    Cgroup(PathBuf),
    /// This and the rest take the training processes only.
    Netns(Netns),
    SlurmJob(String),
    All,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Ready {
        header: Header,
        host: String,
    },
    Refused(String),
    Launched(Result<LaunchId, String>),
    /// How many processes there are so far.
    Attached(Result<usize, String>),
    Synced,
    /// For `-v`.
    Log(String),
    /// For the user: part of what was asked for could not be done.
    Warning(String),
    Event(Event),
    Line(Box<Line>),
}
