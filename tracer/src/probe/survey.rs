//! Finds out which backends this host can run. Each look is a worker with a deadline, because a
//! broken GPU driver can hang whoever asks.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, anyhow, bail, ensure};

use super::supervisor::{Account, Supervisor};
use super::{Backend, Request, libnccl};
use crate::failure::Usage;
use crate::session::{Observer, own_program};

const HAS_TORCH: &str = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))";
/// Each takes a CUDA context and its buffers, so a mistyped --world-size would fill the GPU.
const MOST_RANKS_A_GPU: u32 = 4;

pub struct Choice {
    pub backend: Backend,
    /// Why, if none was named.
    pub reason: Option<String>,
    pub gpus: Option<u32>,
    pub nccl_lib: Option<PathBuf>,
    pub python: PathBuf,
}

pub fn choose(request: &Request, observer: &Observer) -> Result<Choice> {
    let python = request.python.clone().unwrap_or("python3".into());
    let named = request.nccl_lib.as_deref().map(libnccl::named).transpose().map_err(Usage)?;
    let mut choice =
        Choice { backend: Backend::Bootstrap, reason: None, gpus: None, nccl_lib: None, python };
    let mut obstacles = Vec::new();
    let implied = request.backend.or(named.as_ref().map(|_| Backend::Nccl));
    for backend in implied
        .map_or(vec![Backend::Nccl, Backend::Gloo, Backend::Bootstrap], |backend| vec![backend])
    {
        choice.nccl_lib = named
            .clone()
            .or_else(|| (backend == Backend::Nccl).then(|| libnccl::find(&choice.python)));
        let usable = match (backend, &choice.nccl_lib) {
            (Backend::Nccl, Some(library)) => {
                gpus(request, observer, library).map(|gpus| choice.gpus = Some(gpus))
            }
            (Backend::Gloo, _) => torch(request, observer, &choice.python),
            _ => Ok(()),
        };
        choice.backend = backend;
        match usable {
            Ok(()) => break,
            Err(error) if implied.is_some() => return Err(Usage(error).into()),
            Err(error) => obstacles.push(format!(
                "not {}: {}",
                backend.name(),
                error.to_string().split(". ").next().unwrap_or_default()
            )),
        }
    }
    obstacles.insert(0, "the best available".into());
    choice.reason = implied.is_none().then(|| obstacles.join("; "));
    Ok(choice)
}

fn look(request: &Request, observer: &Observer, command: Command) -> Result<Account> {
    let mut supervisor = Supervisor::new(request.deadline, observer);
    supervisor.start(0, command)?;
    Ok(supervisor.finish().remove(0))
}

fn gpus(request: &Request, observer: &Observer, library: &Path) -> Result<u32> {
    let mut command = own_program(&["internal", "probe-gpus"]);
    command.arg(library);
    let account = look(request, observer, command)?;
    let Some(gpus) = account.gpus else {
        bail!(
            account
                .error
                .or(account.failure.map(|failure| format!("the look at the GPUs {failure}")))
                .unwrap_or_default()
        );
    };
    let wanted = request.local_ranks.filter(|_| request.placement.is_none()).unwrap_or(1);
    ensure!(
        wanted.div_ceil(gpus) <= MOST_RANKS_A_GPU,
        "at most {MOST_RANKS_A_GPU} ranks can share a GPU, and this host shows {gpus}. Lower --world-size"
    );
    Ok(gpus)
}

fn torch(request: &Request, observer: &Observer, python: &Path) -> Result<()> {
    let mut command = Command::new(python);
    command.args(["-c", HAS_TORCH]);
    let remedy = "Name the Python of your training environment with --python";
    let account =
        look(request, observer, command).map_err(|error| anyhow!("{error:#}. {remedy}"))?;
    ensure!(account.failure.is_none(), "{} has no PyTorch. {remedy}", python.display());
    Ok(())
}
