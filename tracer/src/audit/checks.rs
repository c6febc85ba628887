//! The checks, as data: what each end does, before and after both have met half-way.
//!
//! One failed attempt fails a check. Nearly every transparent proxy fails `closed-port`, because it
//! accepts before it dials on. `added-delay` passes if the median of 9 first exchanges takes at
//! most 50 ms beyond two round trips.

/// One thing that an end does with its connection.
#[derive(Clone, Copy, PartialEq)]
pub enum Act {
    /// Connect, or accept.
    Open,
    /// Connect, and expect to be refused.
    BeRefused,
    Send(usize),
    /// Read this many bytes, and compare them with what the other end sends.
    Receive(usize),
    ReceiveEnd,
    ShutDown,
    Close,
    /// Stay idle for a moment.
    Pause,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// All attempts at once, each with a listener of its own.
    Parallel,
    /// All attempts at once, on one listener.
    Burst,
    /// One after another, timed.
    Timed,
    /// As `Parallel`, and the two ends compare addresses afterwards.
    Addresses,
    /// The ports are bound and nothing listens.
    Closed,
}

pub struct Check {
    pub id: &'static str,
    /// Completes "Training relies on this: ...".
    pub behaviour: &'static str,
    /// Whether a failure stops jobs, as opposed to slowing or confusing them.
    pub critical: bool,
    pub shape: Shape,
    /// Neither end starts its second part before both have finished their first.
    pub client: [&'static [Act]; 2],
    pub server: [&'static [Act]; 2],
}

use Act::{BeRefused, Close, Open, Pause, Receive, ReceiveEnd, Send, ShutDown};

/// The size of an NCCL check-in.
const SMALL: usize = 80;
/// Many segments, and still within the kernel's buffers while nobody reads.
const LARGE: usize = 64 << 10;

const EXCHANGE: Check = Check {
    id: "",
    behaviour: "",
    critical: true,
    shape: Shape::Parallel,
    client: [&[], &[Open, Send(SMALL), Receive(SMALL)]],
    server: [&[], &[Open, Receive(SMALL), Send(SMALL), ReceiveEnd]],
};

pub const CHECKS: &[Check] = &[
    Check {
        id: "send-close-small",
        behaviour: "80 bytes sent just before close arrive, although the server accepts only afterwards",
        client: [&[Open, Send(SMALL), Close], &[]],
        server: [&[], &[Open, Receive(SMALL), ReceiveEnd]],
        ..EXCHANGE
    },
    Check {
        id: "send-close-large",
        behaviour: "64 KiB sent just before close arrive, although the server accepts only afterwards",
        client: [&[Open, Send(LARGE), Close], &[]],
        server: [&[], &[Open, Receive(LARGE), ReceiveEnd]],
        ..EXCHANGE
    },
    Check {
        id: "send-shutdown-small",
        behaviour: "80 bytes sent just before shutdown and close arrive, as NCCL's check-in must",
        client: [&[Open, Send(SMALL), ShutDown, Close], &[]],
        server: [&[], &[Open, Receive(SMALL), ReceiveEnd]],
        ..EXCHANGE
    },
    Check {
        id: "send-shutdown-large",
        behaviour: "64 KiB sent just before shutdown and close arrive",
        client: [&[Open, Send(LARGE), ShutDown, Close], &[]],
        server: [&[], &[Open, Receive(LARGE), ReceiveEnd]],
        ..EXCHANGE
    },
    Check {
        id: "half-close",
        behaviour: "a client that has shut down its sending side still gets the answer",
        client: [&[], &[Open, Send(SMALL), ShutDown, Receive(SMALL), ReceiveEnd]],
        server: [&[], &[Open, Receive(SMALL), ReceiveEnd, Send(SMALL)]],
        ..EXCHANGE
    },
    Check {
        id: "server-first",
        behaviour: "a server is heard by a client that has not spoken",
        client: [&[], &[Open, Receive(SMALL)]],
        server: [&[], &[Open, Send(SMALL), ReceiveEnd]],
        ..EXCHANGE
    },
    Check {
        id: "silent-client",
        behaviour: "a client that says nothing reaches the server, and can speak later",
        client: [&[Open], &[Pause, Send(SMALL), Receive(SMALL)]],
        server: [&[Open], &[Receive(SMALL), Send(SMALL), ReceiveEnd]],
        ..EXCHANGE
    },
    Check {
        id: "closed-port",
        behaviour: "a connection to a closed port is refused, which tells a rank to try again",
        critical: false,
        shape: Shape::Closed,
        client: [&[], &[BeRefused]],
        server: [&[], &[]],
    },
    Check {
        id: "peer-address",
        behaviour: "the server sees the client's own IP address",
        critical: false,
        shape: Shape::Addresses,
        client: [&[Open, Send(SMALL)], &[]],
        server: [&[Open], &[]],
    },
    Check {
        id: "bytes-unaltered",
        behaviour: "bytes arrive as they were sent, in both directions",
        client: [&[], &[Open, Send(LARGE), Receive(LARGE)]],
        server: [&[], &[Open, Receive(LARGE), Send(LARGE), ReceiveEnd]],
        ..EXCHANGE
    },
    Check {
        id: "burst",
        behaviour: "one listener serves hundreds of clients that connect at once",
        shape: Shape::Burst,
        ..EXCHANGE
    },
    Check {
        id: "added-delay",
        behaviour: "a new connection's first exchange is not held up; NCCL's root serves one rank at a time",
        critical: false,
        shape: Shape::Timed,
        ..EXCHANGE
    },
];

impl Check {
    pub fn attempts(&self) -> usize {
        match self.shape {
            Shape::Burst => 256,
            Shape::Timed => 9,
            // A fault that strikes one time in twenty escapes all of these once in 1,300 audits.
            _ => 140,
        }
    }
}
