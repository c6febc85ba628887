//! The load-time settings of the eBPF object: struct offsets from BTF, and this architecture's
//! registers and call numbers.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow};
use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};
use btfparse::{ErrorKind, Offset, Readable, TypeInformation, TypeVariant};
use ranksnoop_ebpf::{CALL_NUMBERS, Call, Config, FIELDS, FunctionRegisters, NO_REGISTER};

use super::protocol::Hooks;
use super::syscalls::SOCKET_CALLS;

/// Members of `pt_regs`.
struct Registers {
    number: &'static str,
    arguments: [&'static str; 5],
    /// The register that tells a 32-bit call, the bit that does, and its value for a native call.
    mode: (&'static str, u32, u32),
    /// These are a function's, at its first instruction.
    code: &'static str,
    stack: &'static str,
    link: Option<&'static str>,
    function_arguments: &'static [&'static str],
}

#[cfg(target_arch = "x86_64")]
const REGISTERS: Registers = Registers {
    number: "orig_ax",
    arguments: ["di", "si", "dx", "r10", "r8"],
    mode: ("cs", 0x10, 0x10),
    code: "ip",
    stack: "sp",
    link: None,
    function_arguments: &["di", "si", "dx", "cx", "r8", "r9"],
};

/// At exit `regs[0]` holds the result, and the first argument has moved.
#[cfg(target_arch = "aarch64")]
const REGISTERS: Registers = Registers {
    number: "syscallno",
    arguments: ["orig_x0", "regs[1]", "regs[2]", "regs[3]", "regs[4]"],
    mode: ("pstate", 0x10, 0),
    code: "pc",
    stack: "sp",
    link: Some("regs[30]"),
    function_arguments: &[
        "regs[0]", "regs[1]", "regs[2]", "regs[3]", "regs[4]", "regs[5]", "regs[6]", "regs[7]",
    ],
};

pub fn config(btf: &[u8], pid_namespace: u32, user: u32, hooks: Hooks) -> Result<Config> {
    let types = TypeInformation::new(&InMemory(btf)).map_err(|error| anyhow!("{error:?}"))?;
    // `id_of` will not do: functions and variables share names with these structs.
    let mut structs: HashMap<&str, Vec<u32>> = HashMap::new();
    for (id, variant) in types.get() {
        if let TypeVariant::Struct(found) = variant
            && let Some(name) = found.name()
        {
            structs.entry(name).or_default().push(*id);
        }
    }
    let ids = |name: &str| structs.get(name).into_iter().flatten().copied();
    let offset = |owner: &str, path: &str| {
        let found = ids(owner).find_map(|id| types.offset_of(id, path).ok());
        Ok::<_, anyhow::Error>(match found.with_context(|| format!("no {owner}.{path}"))?.1 {
            Offset::ByteOffset(bytes) => bytes,
            Offset::BitOffsetAndSize(bits, _) => bits / 8,
        })
    };
    let (mode_register, mode_mask, native_mode) = REGISTERS.mode;
    let mut config = Config {
        offsets: [0; FIELDS.len()],
        number_register: offset("pt_regs", REGISTERS.number)?,
        argument_registers: [0; 5],
        mode_register: offset("pt_regs", mode_register)?,
        mode_mask,
        native_mode,
        upid_size: ids("upid").find_map(|id| types.size_of(id).ok()).context("no upid")? as u32,
        pid_namespace,
        user,
        follow_forks: (!matches!(hooks, Hooks::Calls { follow_forks: false, .. })).into(),
        has_typed_task: has_typed_task().into(),
        reports_every_call: matches!(hooks, Hooks::Calls { .. }).into(),
        function_registers: FunctionRegisters {
            code: offset("pt_regs", REGISTERS.code)?,
            stack: offset("pt_regs", REGISTERS.stack)?,
            link: REGISTERS.link.map_or(Ok(NO_REGISTER), |link| offset("pt_regs", link))?,
            arguments: [NO_REGISTER; 8],
        },
        calls: [Call::Other as u8; CALL_NUMBERS],
    };
    for (slot, (owner, path)) in config.offsets.iter_mut().zip(FIELDS) {
        *slot = offset(owner, path)?;
    }
    for (slot, register) in config.argument_registers.iter_mut().zip(REGISTERS.arguments) {
        *slot = offset("pt_regs", register)?;
    }
    let slots = config.function_registers.arguments.iter_mut();
    for (slot, register) in slots.zip(REGISTERS.function_arguments) {
        *slot = offset("pt_regs", register)?;
    }
    config.calls[libc::SYS_mmap as usize] = Call::Map as u8;
    for (number, _, call) in SOCKET_CALLS {
        if matches!(hooks, Hooks::Calls { .. }) || !matches!(call, Call::Create | Call::Control) {
            config.calls[*number as usize] = *call as u8;
        }
    }
    Ok(config)
}

/// Every kind of tracing program has the same helpers, and this kind loads without a target.
fn has_typed_task() -> bool {
    is_helper_supported(ProgramType::RawTracePoint, BpfHelper::BPF_FUNC_get_current_task_btf)
        .unwrap_or(false)
}

struct InMemory<'a>(&'a [u8]);

impl Readable for InMemory<'_> {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer
            .copy_from_slice(bytes.ok_or_else(|| btfparse::Error::new(ErrorKind::EOF, "cut off"))?);
        Ok(())
    }
}
