//! A socket's life: state changes, resets and its end.
//!
//! These hooks see what no system call shows: a handshake that completes before `accept`, a
//! blocked `connect`, a close by exit. The byte counts come from the socket, so they hold however
//! the data moved, and an outsider's buffers are never read. They mostly run in softirq, where the
//! current process is a bystander, so they name no owner.
//!
//! The kernel skips a program that interrupts itself, as one does when a softirq arrives during a
//! `close`. So each hook has a spare, attached after it, that does the work if the first did not.

use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::BtfTracePointContext;
use ranksnoop_ebpf::{Call, Field, Kind};

use crate::kernel::{Object, Registers, Struct, Typed};
use crate::maps::{FLOWS, launch_of};
use crate::sockets::{in_scope, is_tcp, named_port, report};
use crate::tasks::{current_pid, introduce};
use crate::{data, settled};

const SYN_SENT: u8 = 2;
const TIME_WAIT: u8 = 6;
const LISTEN: u8 = 10;
const NEW_SYN_RECV: u8 = 12;

macro_rules! hooks {
    ($($slot:literal $tracepoint:literal: $first:ident, $spare:ident => $work:expr;)*) => {$(
        #[btf_tracepoint(function = $tracepoint)]
        pub fn $first(context: BtfTracePointContext) -> u32 {
            ($work)(&context);
            swap_handled($slot, context.arg(0));
            0
        }

        #[btf_tracepoint(function = $tracepoint)]
        pub fn $spare(context: BtfTracePointContext) -> u32 {
            if swap_handled($slot, 0) != context.arg(0) {
                ($work)(&context);
            }
            0
        }
    )*};
}

hooks! {
    0 "inet_sock_set_state": inet_sock_set_state, spare_inet_sock_set_state => state_changes;
    1 "tcp_send_reset": tcp_send_reset, spare_tcp_send_reset => |context| report_reset(Kind::ResetSent, context);
    2 "tcp_receive_reset": tcp_receive_reset, spare_tcp_receive_reset => |context| report_reset(Kind::ResetReceived, context);
    3 "tcp_destroy_sock": tcp_destroy_sock, spare_tcp_destroy_sock => report_end;
}

/// The socket that each hook's first program has just dealt with on this CPU. An interrupt between
/// the two programs can only make both report, and the recorder drops the repeat.
#[map]
static HANDLED: PerCpuArray<u64> = PerCpuArray::with_max_entries(4, 0);

#[inline(always)]
fn swap_handled(slot: u32, sock: u64) -> u64 {
    // SAFETY: the slot is this CPU's, and array values are never freed.
    HANDLED.get_ptr_mut(slot).map_or(0, |handled| unsafe { handled.replace(sock) })
}

#[inline(always)]
fn state_changes(context: &BtfTracePointContext) {
    let Some(sock) = Typed::tcp_sock(context) else { return };
    let (old, new) = (context.arg::<u32>(1) as u8, context.arg::<u32>(2) as u8);
    // The changes that are always made by the socket's owner.
    let pid = if new == SYN_SENT || new == LISTEN { current_pid() } else { 0 };
    let launch = if pid == 0 { 0 } else { launch_of(pid) };
    if old == new || !is_tcp(sock) || !in_scope(sock, launch) {
        return;
    }
    if pid != 0 {
        introduce(pid);
    }
    if new == LISTEN {
        return report(Kind::Listening, pid, sock, |record| {
            (record.old_state, record.state) = (old, new);
            record.named_port = named_port(Object::first_argument(context));
            // The socket has the backlog only as the kernel has capped it.
            record.argument = match Registers::of_current_call() {
                Some(registers) if registers.call() == Call::Listen => registers.argument::<1>(),
                _ => sock.get::<u32>(Field::SockBacklog).into(),
            };
        });
    }
    if launch != 0 {
        data::flow_of(Object::first_argument(context));
    }
    report(Kind::State, pid, sock, |record| (record.old_state, record.state) = (old, new));
}

#[inline(always)]
fn report_reset(kind: Kind, context: &BtfTracePointContext) {
    let sock = Object::first_argument(context);
    // A reset may be sent for no socket, or for one that is only a stub.
    let stub = matches!(sock.get::<u8>(Field::SockState), 0 | TIME_WAIT | LISTEN | NEW_SYN_RECV);
    if !stub && in_scope(sock, 0) {
        report(kind, 0, sock, |_| {});
    }
}

/// The only sign that a socket which was merely bound has let go of its port.
#[inline(always)]
fn report_end(context: &BtfTracePointContext) {
    let Some(sock) = Typed::tcp_sock(context) else { return };
    // SAFETY: the map is preallocated, so a value stays readable after its removal.
    let spins = unsafe { FLOWS.get(sock.address()) }.map(|flow| flow.spins);
    if in_scope(sock, 0) {
        report(Kind::Destroy, 0, sock, |record| record.spins = spins.unwrap_or(0));
    }
    if spins.is_some() {
        let _ = FLOWS.remove(sock.address());
        settled::remove(Object::first_argument(context));
    }
}
