//! Where a rank stands, and whether that is a wait for the other ranks or for its GPU.

use ranksnoop_capture::{Frame, Library, Stack, ThreadState};

use super::{Model, Moment, ProcessRef};
use crate::adapters::torch;

pub struct Reading {
    pub at: Moment,
    /// It has had these frames since then.
    pub since: Moment,
    pub stack: Stack,
}

/// What a stack says about waiting.
#[derive(Clone, Copy, PartialEq)]
pub enum Posture {
    /// In a framework's code that waits for other ranks.
    InCollective,
    /// It uses a GPU, and does what a wait for that GPU looks like.
    OnGpu,
    /// Asleep on a lock, which a collective's `wait()` in the job's own code is too.
    OnLock,
    Elsewhere,
}

impl Reading {
    /// The innermost frame that the job's authors wrote, or else the innermost of all.
    pub fn place(&self) -> Option<&Frame> {
        let frames = &self.stack.frames;
        frames.iter().find(|frame| !frame.installed).or(frames.first())
    }
}

impl Model {
    /// Its latest before it ended or was asked to stop, unless it has made a call since.
    pub fn stack_of(&self, process: ProcessRef) -> Option<&Reading> {
        let until = self.left_to_run_until(process);
        let reading = self[process].stacks.iter().rfind(|reading| reading.at <= until)?;
        let has_moved = self.last_call(process).is_some_and(|at| reading.at < at && at <= until);
        (!has_moved).then_some(reading)
    }

    pub fn posture(&self, process: ProcessRef) -> Option<Posture> {
        let Stack { state, frames, .. } = &self.stack_of(process)?.stack;
        // PyTorch maps NCCL whether or not it is used.
        let is_uncounted = self[process].undecoded || !self[process].unprobed.is_empty();
        let has_gpu = is_uncounted && self[process].nccl().is_some()
            || self.handles_of(process).any(|handle| handle.library == Library::Nccl);
        Some(match state {
            ThreadState::Stopped | ThreadState::DiskWait => Posture::Elsewhere,
            ThreadState::InCuda => Posture::OnGpu,
            ThreadState::Spinning if has_gpu => Posture::OnGpu,
            _ if has_gpu && frames.first().is_some_and(torch::waits_for_gpu) => Posture::OnGpu,
            ThreadState::Running => Posture::Elsewhere,
            _ if frames.first().is_some_and(torch::waits_for_ranks) => Posture::InCollective,
            ThreadState::Futex | ThreadState::Unknown
                if !frames.first().is_some_and(|top| top.installed) =>
            {
                Posture::OnLock
            }
            _ => Posture::Elsewhere,
        })
    }

    /// Whether its stack shows it waiting for its GPU or inside a collective.
    pub fn is_held(&self, process: ProcessRef) -> bool {
        matches!(self.posture(process), Some(Posture::InCollective | Posture::OnGpu))
    }

    /// One stack, no processor time and no I/O.
    pub fn is_idle(&self, process: ProcessRef) -> bool {
        self.stack_of(process).is_some_and(|reading| !reading.stack.is_working)
    }
}
