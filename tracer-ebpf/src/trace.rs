//! Every socket call of the job, for `trace`. These two programs are loaded for nothing else.
//!
//! `sys_enter` gives a call its duration, and is the last chance to see a socket that is being
//! closed. Of a run of `EAGAIN`s only the first leaves the kernel; the rest are counted.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_ktime_get_ns};
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::{HashMap, LruHashMap};
use aya_ebpf::programs::BtfTracePointContext;
use ranksnoop_ebpf::{BitField, Call, Ends, Entered, Field, Loss, Spin, SpinKey, UNTIL_EXEC};
use zerocopy::FromZeros;

use crate::calls::Returned;
use crate::data::EAGAIN;
use crate::kernel::{Object, Registers, Struct, user};
use crate::maps::{count, launch_of};
use crate::sockets::{AF_INET, IPPROTO_UDP, behind, file_of, inode_of};
use crate::tasks::{current_pid, id_of, introduce};
use crate::{call_record, mappings};

/// By the kernel's own thread id. The loader sizes these maps.
#[map]
static ENTERED: HashMap<u32, Entered> = HashMap::with_max_entries(1, 0);
#[map]
static SPINS: LruHashMap<SpinKey, Spin> = LruHashMap::with_max_entries(1, 0);
/// The pids and descriptors whose last `close` was a socket's.
#[map]
static CLOSED: LruHashMap<[u32; 2], u8> = LruHashMap::with_max_entries(1, 0);

/// The call and its caller's pid, if both are traced.
#[inline(always)]
fn traced(registers: Registers) -> Option<(Call, u32)> {
    let call = Some(registers.call()).filter(|call| !matches!(call, Call::Other | Call::Map))?;
    let pid = current_pid();
    let launch = launch_of(pid);
    (launch != 0 && launch & UNTIL_EXEC == 0 && registers.is_native()).then_some((call, pid))
}

/// Fills in `entered`, and returns whether the call has to do with a socket.
#[inline(always)]
fn examine(registers: Registers, call: Call, pid: u32, entered: &mut Entered) -> bool {
    (entered.pid, entered.number, entered.descriptor) = (pid, registers.number(), -1);
    entered.thread = id_of(Object::current_task());
    if call == Call::Create {
        return true;
    }
    let first = registers.argument::<0>();
    (entered.descriptor, entered.sends) = (first as i32, call.sends().into());
    if matches!(call, Call::Receive | Call::ReceiveMessage | Call::ReceiveMessages) {
        let arguments =
            [registers.argument::<1>(), registers.argument::<4>(), registers.argument::<5>()];
        entered.address_room = user(call_record::sender_place(call, arguments).1);
    }
    if describe(first, &mut entered.ends) {
        if call == Call::Close {
            let _ = CLOSED.insert([pid, first as u32], 0, 0);
        }
        return true;
    }
    if matches!(call, Call::Splice | Call::SendFile) {
        let (as_splice, as_sendfile) = (registers.argument::<2>(), registers.argument::<1>());
        let other = if call == Call::Splice { as_splice } else { as_sendfile };
        if describe(other, &mut entered.ends) {
            (entered.descriptor, entered.sends) = (other as i32, (call == Call::Splice).into());
            return true;
        }
    }
    // A descriptor that is not open may have been a socket's. But programs close every number
    // before an `exec`, so a `close` counts only where it is a socket's second.
    let is_unused = file_of(first).0 == 0;
    match call {
        Call::Close => CLOSED.remove([pid, first as u32]).is_ok() && is_unused,
        _ => is_unused || !call.takes_any_file(),
    }
}

#[inline(never)]
fn describe(descriptor: u64, ends: &mut Ends) -> bool {
    let Some(sock) = behind(descriptor) else { return false };
    ends.inode = inode_of(sock);
    sock.copy(Field::SockFamily, &mut ends.family);
    ends.protocol = sock.bits(BitField::SockProtocol);
    if ends.family == AF_INET {
        sock.copy(Field::SockLocal4, &mut ends.local);
        sock.copy(Field::SockRemote4, &mut ends.remote);
    } else {
        sock.copy(Field::SockLocal6, &mut ends.local);
        sock.copy(Field::SockRemote6, &mut ends.remote);
    }
    sock.copy(Field::SockLocalPort, &mut ends.local_port);
    sock.copy(Field::SockRemotePort, &mut ends.remote_port);
    true
}

#[btf_tracepoint(function = "sys_enter")]
pub fn trace_sys_enter(context: BtfTracePointContext) -> u32 {
    let registers = Registers::of(&context);
    let Some((call, pid)) = traced(registers) else { return 0 };
    let mut entered = Entered::new_zeroed();
    if examine(registers, call, pid, &mut entered) {
        introduce(pid);
        // SAFETY: the helper takes no arguments and is valid in every program.
        entered.time = unsafe { bpf_ktime_get_ns() };
        #[allow(clippy::needless_borrows_for_generic_args, reason = "a copy would take stack")]
        if ENTERED.insert(bpf_get_current_pid_tgid() as u32, &entered, 0).is_err() {
            count(Loss::MapFull);
        }
    }
    0
}

#[btf_tracepoint(function = "sys_exit")]
pub fn trace_sys_exit(context: BtfTracePointContext) -> u32 {
    let registers = Registers::of(&context);
    if registers.call() == Call::Map {
        mappings::mapped(registers);
        return 0;
    }
    let Some((call, pid)) = traced(registers) else { return 0 };
    if call == Call::Listen {
        mappings::listened(pid);
    }
    let (thread, mut entered) = (bpf_get_current_pid_tgid() as u32, Entered::new_zeroed());
    // SAFETY: the map is preallocated, and only this thread changes this entry.
    if let Some(known) = unsafe { ENTERED.get(thread) } {
        entered = *known;
        let _ = ENTERED.remove(thread);
    } else if call == Call::Close || !examine(registers, call, pid, &mut entered) {
        return 0;
    }
    let returned = Returned { call, pid, result: context.arg(1), registers };
    let mut spin = Spin::default();
    if is_spinning(&returned, &entered, &mut spin) {
        return 0;
    }
    // A UDP socket's first send gives it a port.
    let may_have_bound = entered.ends.protocol == IPPROTO_UDP && entered.ends.local_port == [0; 2];
    if matches!(call, Call::Create | Call::Accept) && returned.result > 0 {
        describe(returned.result as u64, &mut entered.ends);
    } else if may_have_bound || matches!(call, Call::Bind | Call::Listen | Call::Connect) {
        describe(entered.descriptor as u64, &mut entered.ends);
    }
    introduce(pid);
    call_record::report(&returned, &entered, &spin);
    0
}

/// Counts the call if it is one `EAGAIN` after another. Otherwise `totals` gets the count so far.
#[inline(always)]
fn is_spinning(returned: &Returned, entered: &Entered, totals: &mut Spin) -> bool {
    let key = SpinKey { inode: entered.ends.inode, thread: entered.thread, number: entered.number };
    let again = returned.errno() == EAGAIN;
    // SAFETY: the map is preallocated, and only this thread changes this entry.
    let Some(spin) = SPINS.get_ptr_mut(key).map(|spin| unsafe { &mut *spin }) else {
        if again {
            let _ = SPINS.insert(key, Spin { spinning: 1, ..Spin::default() }, 0);
        }
        return false;
    };
    if again && spin.spinning != 0 {
        spin.count += 1;
        // SAFETY: the helper takes no arguments and is valid in every program.
        spin.nanoseconds += unsafe { bpf_ktime_get_ns() } - entered.time;
        return true;
    }
    spin.spinning = again.into();
    *totals = *spin;
    false
}
