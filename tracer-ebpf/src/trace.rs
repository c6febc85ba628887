//! Every socket call of the job, for `trace`. These two programs are loaded for nothing else.
//!
//! `sys_enter` gives a call its duration, and is the last chance to see a socket that is being
//! closed. Of a run of `EAGAIN`s only the first leaves the kernel; the rest are counted.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_ktime_get_ns};
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::{HashMap, LruHashMap};
use aya_ebpf::programs::BtfTracePointContext;
use ranksnoop_ebpf::{
    Call, CallRecord, Ends, Entered, FIRST_BYTES, FOLLOWED_BYTES, Field, Kind, Loss, Spin, SpinKey,
    UNTIL_EXEC,
};
use zerocopy::FromZeros;

use crate::calls::Returned;
use crate::data::{EAGAIN, MSGHDR_IOV, WithBytes};
use crate::kernel::{Object, Registers, Struct, copy_from_user, user};
use crate::mappings;
use crate::maps::{count, emit, launch_of};
use crate::sockets::{AF_INET, behind, inode_of};
use crate::tasks::{current_pid, id_of, introduce, is_readable};

/// By the kernel's own thread id. The loader sizes both maps.
#[map]
static ENTERED: HashMap<u32, Entered> = HashMap::with_max_entries(1, 0);
#[map]
static SPINS: LruHashMap<SpinKey, Spin> = LruHashMap::with_max_entries(1, 0);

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
    let mut descriptor = registers.argument::<0>();
    let mut found = describe(descriptor, &mut entered.ends);
    if !found && call == Call::Splice {
        descriptor = registers.argument::<2>();
        found = describe(descriptor, &mut entered.ends);
    }
    entered.descriptor = descriptor as i32;
    // The others are for sockets alone, so their failure on anything else is worth a line.
    found
        || matches!(call, Call::Control | Call::Bind | Call::Listen | Call::Connect | Call::Accept)
}

#[inline(never)]
fn describe(descriptor: u64, ends: &mut Ends) -> bool {
    let Some(sock) = behind(descriptor) else { return false };
    ends.inode = inode_of(sock);
    sock.copy(Field::SockFamily, &mut ends.family);
    sock.copy(Field::SockProtocol, &mut ends.protocol);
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
    match call {
        Call::Create | Call::Accept if returned.result > 0 => {
            describe(returned.result as u64, &mut entered.ends)
        }
        Call::Bind | Call::Listen | Call::Connect => {
            describe(entered.descriptor as u64, &mut entered.ends)
        }
        _ => false,
    };
    introduce(pid);
    let [address, length] = first_part(&returned);
    if length > FIRST_BYTES as u64 {
        report::<FOLLOWED_BYTES>(&returned, &entered, &spin, address, length);
    } else {
        report::<FIRST_BYTES>(&returned, &entered, &spin, address, length);
    }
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

/// The address and length of the first run of bytes that the call moved.
#[inline(always)]
fn first_part(returned: &Returned) -> [u64; 2] {
    let (buffer, moved) = (returned.argument::<1>(), returned.result.max(0) as u64);
    let [address, size] = match returned.call {
        Call::Write | Call::Read | Call::Receive => [buffer, moved],
        Call::WriteVector | Call::ReadVector => user(buffer),
        Call::SendMessage | Call::ReceiveMessage => user(user(buffer + MSGHDR_IOV)),
        Call::SendMessages if moved > 0 => return user(user(buffer + MSGHDR_IOV)),
        _ => [0, 0],
    };
    [address, size.min(moved)]
}

#[inline(always)]
fn report<const N: usize>(
    returned: &Returned,
    entered: &Entered,
    spin: &Spin,
    address: u64,
    length: u64,
) {
    emit(Kind::Call, returned.pid, |place: &mut WithBytes<CallRecord, N>, head| {
        let record = &mut place.record;
        (record.head, record.entered, record.result, record.spin) =
            (head, *entered, returned.result, *spin);
        record.arguments =
            [returned.argument::<1>(), returned.argument::<2>(), returned.argument::<3>()];
        let (pointer, size) = match returned.call {
            Call::Bind | Call::Connect => {
                (record.arguments[0], u64::from(record.arguments[1] as u32))
            }
            Call::Control => (record.arguments[2], 4),
            // Of `write`, this is whatever the register held. The recorder knows which call it is.
            Call::Write => (returned.argument::<4>(), 24),
            _ => (0, 0),
        };
        record.pointed_at = [0; 24];
        if pointer != 0 {
            copy_from_user(&mut record.pointed_at, pointer, size.min(24));
        }
        // What a setuid program sends and receives is not its caller's to read.
        let length = if is_readable() { length.min(N as u64) } else { 0 };
        record.captured =
            if copy_from_user(&mut place.bytes, address, length) { length } else { 0 };
        true
    });
}
