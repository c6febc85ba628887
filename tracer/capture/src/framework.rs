//! The stacks that start or connect a job's ranks, and the names by which each is known.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Framework {
    Torchrun,
    Accelerate,
    Lightning,
    DeepSpeed,
    Jax,
    OpenMpi,
    Mpich,
    Paddle,
    Ray,
    #[serde(other)]
    Unknown,
}

impl Framework {
    /// Whose launcher a Python script or module is.
    pub fn of_script(script: &str) -> Option<Self> {
        Some(match script {
            "torchrun" | "torch.distributed.run" | "torch.distributed.launch" => Self::Torchrun,
            "accelerate" | "accelerate-launch" | "accelerate.commands.launch" => Self::Accelerate,
            "deepspeed" | "ds" | "deepspeed.launcher.launch" => Self::DeepSpeed,
            "fleetrun" | "paddle.distributed.launch" => Self::Paddle,
            "ray" => Self::Ray,
            _ => return None,
        })
    }

    /// Whose shared library has this file name.
    pub fn of_library(name: &str) -> Option<Self> {
        const LIBRARIES: [(&str, Framework); 7] = [
            ("libjax_common.so", Framework::Jax),
            ("xla_extension.so", Framework::Jax),
            ("libmpi.so.40", Framework::OpenMpi),
            ("libmpi.so.12", Framework::Mpich),
            ("libmpich.so", Framework::Mpich),
            ("libpaddle.so", Framework::Paddle),
            ("_raylet.so", Framework::Ray),
        ];
        LIBRARIES.iter().find(|(start, _)| name.starts_with(start)).map(|(_, framework)| *framework)
    }
}
