//! Names protocols that are not the job's, by how they begin.

use crate::{Message, host_and_port};

const OPENINGS: &[(&[u8], &str)] = &[
    (b"GET /", "http"),
    (b"HEAD /", "http"),
    (b"POST /", "http"),
    (b"PUT /", "http"),
    (b"OPTIONS ", "http"),
    (b"CONNECT ", "http"),
    (b"GET http", "http"),
    (b"POST http", "http"),
    (b"HTTP", "http"),
    (b"PRI * HTTP/2", "http2"),
    (b"SSH-", "ssh"),
];

pub fn label(bytes: &[u8]) -> Option<Message> {
    let protocol = match bytes {
        // A handshake record that holds a client's or a server's hello.
        [0x16, 3, 0..=4, _, _, 1 | 2, 0, ..] => "tls",
        // A server's SETTINGS frame, or as much of one as a store client reads.
        [0, 0, length, 4] | [0, 0, length, 4, 0, 0, 0, 0, 0, ..] if length % 6 == 0 => "http2",
        _ => OPENINGS.iter().find(|(opening, _)| bytes.starts_with(opening))?.1,
    };
    Some(Message::Foreign { protocol: protocol.into() })
}

pub fn is_http2(message: &Message) -> bool {
    matches!(message, Message::Foreign { protocol } if protocol == "http2")
}

/// The destination in a request line that is meant for a proxy.
pub fn proxy_request(bytes: &[u8]) -> Option<Message> {
    let mut words = bytes.split(|byte| *byte == b' ').map(str::from_utf8);
    let (method, target) = (words.next()?.ok()?, words.next()?.ok()?);
    let authority = match method {
        "CONNECT" => target,
        _ => target.strip_prefix("http://")?.split(['/', '?', '#']).next()?,
    };
    // Without the line's end, what looks like a host could be the start of a password.
    words.next()?.ok();
    let (host, port) = host_and_port(authority.rsplit('@').next()?)?;
    Some(Message::ProxyRequest { host: host.to_ascii_lowercase(), port: port.unwrap_or(80) })
}

pub fn proxy_status(bytes: &[u8]) -> Option<Message> {
    let digits = bytes.strip_prefix(b"HTTP/1.")?.get(2..5)?;
    Some(Message::ProxyStatus { status: str::from_utf8(digits).ok()?.parse().ok()? })
}
