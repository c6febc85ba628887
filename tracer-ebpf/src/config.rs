//! Everything that differs between kernels and architectures, given to the object at load time.

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

macro_rules! fields {
    ($($name:ident = $owner:literal . $path:literal,)*) => {
        /// A member of a kernel struct that the programs read.
        #[derive(Clone, Copy)]
        pub enum Field { $($name,)* }

        /// The struct and member path of each [`Field`], in order.
        pub const FIELDS: &[(&str, &str)] = &[$(($owner, $path),)*];
    };
}

fields! {
    TaskFiles = "task_struct"."files",
    TaskLeader = "task_struct"."group_leader",
    TaskParent = "task_struct"."real_parent",
    TaskPid = "task_struct"."thread_pid",
    TaskThreadId = "task_struct"."pid",
    TaskTgid = "task_struct"."tgid",
    TaskComm = "task_struct"."comm",
    TaskMm = "task_struct"."mm",
    TaskSignal = "task_struct"."signal",
    TaskExitCode = "task_struct"."exit_code",
    TaskStart = "task_struct"."start_boottime",
    TaskNamespaces = "task_struct"."nsproxy",
    SignalLive = "signal_struct"."live",
    SignalExitCode = "signal_struct"."group_exit_code",
    SignalFileLimit = "signal_struct"."rlim[7]",
    PidLevel = "pid"."level",
    PidNumbers = "pid"."numbers",
    UpidNamespace = "upid"."ns",
    PidNamespaceInode = "pid_namespace"."ns.inum",
    NamespacesNet = "nsproxy"."net_ns",
    NetInode = "net"."ns.inum",
    MmExe = "mm_struct"."exe_file",
    TaskCredentials = "task_struct"."cred",
    // The real and the saved uid and gid, and then the effective ones.
    CredentialsIds = "cred"."uid",
    CredentialsCapabilities = "cred"."cap_permitted",
    CredentialsNamespace = "cred"."user_ns",
    UserNamespaceLevel = "user_namespace"."level",
    FilesTable = "files_struct"."fdt",
    TableSize = "fdtable"."max_fds",
    TableFiles = "fdtable"."fd",
    FilePrivate = "file"."private_data",
    FileInode = "file"."f_inode",
    FileMount = "file"."f_path.mnt",
    FileDentry = "file"."f_path.dentry",
    InodeNumber = "inode"."i_ino",
    DentryParent = "dentry"."d_parent",
    DentryName = "dentry"."d_name.name",
    MountInner = "mount"."mnt",
    MountRoot = "mount"."mnt.mnt_root",
    MountParent = "mount"."mnt_parent",
    MountPoint = "mount"."mnt_mountpoint",
    SocketFile = "socket"."file",
    SocketSock = "socket"."sk",
    SockFamily = "sock_common"."skc_family",
    SockState = "sock_common"."skc_state",
    SockFlags = "sock_common"."skc_flags",
    SockNet = "sock_common"."skc_net.net",
    SockLocal4 = "sock_common"."skc_rcv_saddr",
    SockRemote4 = "sock_common"."skc_daddr",
    SockRemotePort = "sock_common"."skc_dport",
    SockLocal6 = "sock_common"."skc_v6_rcv_saddr",
    SockRemote6 = "sock_common"."skc_v6_daddr",
    SockOptions = "sock_common"."skc_reuse",
    SockType = "sock"."sk_type",
    SockProtocol = "sock"."sk_protocol",
    SockError = "sock"."sk_err",
    SockSoftError = "sock"."sk_err_soft",
    SockShutdown = "sock"."sk_shutdown",
    SockSocket = "sock"."sk_socket",
    SockBacklog = "sock"."sk_max_ack_backlog",
    SockLocalPort = "inet_sock"."inet_sport",
    TcpSndNxt = "tcp_sock"."snd_nxt",
    TcpSndUna = "tcp_sock"."snd_una",
    TcpWriteSeq = "tcp_sock"."write_seq",
    TcpRcvNxt = "tcp_sock"."rcv_nxt",
    TcpCopiedSeq = "tcp_sock"."copied_seq",
    TcpBytesAcked = "tcp_sock"."bytes_acked",
    TcpBytesReceived = "tcp_sock"."bytes_received",
}

/// What a system call does to a socket, and where it keeps its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Call {
    Other,
    /// `mmap`, which may bring code to probe.
    Map,
    /// This and [`Self::Control`] are known only while every call is traced.
    Create,
    Close,
    /// Any other call on a socket that moves no data.
    Control,
    Bind,
    Listen,
    Connect,
    Accept,
    Write,
    WriteVector,
    SendMessage,
    SendMessages,
    SendFile,
    Read,
    ReadVector,
    Receive,
    ReceiveMessage,
    ReceiveMessages,
    Splice,
}

/// System-call numbers at or above this are no socket calls on any supported architecture.
pub const CALL_NUMBERS: usize = 512;

/// What is not in a register is on the stack.
pub const NO_REGISTER: u32 = u32::MAX;

/// Where `pt_regs` keeps each of these at a function's first instruction.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FunctionRegisters {
    pub code: u32,
    pub stack: u32,
    /// The return address.
    pub link: u32,
    /// No probed function needs more than one argument from the stack.
    pub arguments: [u32; 8],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Config {
    /// Byte offset of each [`Field`].
    pub offsets: [u32; FIELDS.len()],
    /// Where `pt_regs` keeps the call's number.
    pub number_register: u32,
    /// Where `pt_regs` keeps the first five arguments when the call returns.
    pub argument_registers: [u32; 5],
    /// A call is native when the register at this offset, under `mode_mask`, is `native_mode`.
    pub mode_register: u32,
    pub mode_mask: u32,
    pub native_mode: u32,
    pub upid_size: u32,
    /// Inode of the recorder's pid namespace, or 0 when that is the kernel's first.
    pub pid_namespace: u32,
    /// The uid that the recorder works for.
    pub user: u32,
    /// Non-zero if what a job's process starts is part of the job.
    pub follow_forks: u32,
    /// Non-zero if the kernel has `bpf_get_current_task_btf`, as it does from 5.11.
    pub has_typed_task: u32,
    /// Non-zero if each probed call of a library is reported, and not just counted.
    pub reports_every_call: u32,
    pub function_registers: FunctionRegisters,
    /// The [`Call`] of each system-call number.
    pub calls: [u8; CALL_NUMBERS],
}
