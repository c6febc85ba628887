//! nscd, systemd-resolved and sssd: the question of a request about a host, and how its reply came
//! out. They are also asked about users and groups, which decode to nothing.

use std::ffi::CStr;
use std::net::IpAddr;

use serde::Deserialize;

use crate::{NameService, Question, Resolution};

const SSSD_HEADER_BYTES: usize = 16;

#[derive(Debug, PartialEq)]
pub struct Request {
    /// For a reverse look-up, the address.
    pub name: String,
    pub question: Question,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    Outcome(Resolution),
    /// It does not serve hosts, so the library looks elsewhere.
    Declined,
}

/// `None` until all of it has been sent.
pub fn request(service: NameService, bytes: &[u8]) -> Option<Request> {
    match service {
        NameService::Nscd => nscd_request(bytes),
        NameService::Resolved => resolved_request(bytes),
        NameService::Sssd => sssd_request(bytes),
        NameService::Unknown => None,
    }
}

/// `bytes` may be only the start of the reply. `None` until that tells the outcome.
pub fn reply(service: NameService, bytes: &[u8]) -> Option<Reply> {
    match service {
        NameService::Nscd => nscd_reply(bytes),
        NameService::Resolved => resolved_reply(bytes).map(Reply::Outcome),
        NameService::Sssd => sssd_reply(bytes).map(Reply::Outcome),
        NameService::Unknown => None,
    }
}

fn word(bytes: &[u8], index: usize) -> Option<i32> {
    Some(i32::from_ne_bytes(*bytes.get(4 * index..)?.first_chunk()?))
}

fn by_name(name: &str, question: Question) -> Request {
    Request { name: name.trim_end_matches('.').to_ascii_lowercase(), question }
}

fn by_terminated_name(bytes: &[u8], question: Question) -> Option<Request> {
    Some(by_name(CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()?, question))
}

fn by_address(bytes: &[u8]) -> Option<Request> {
    let ipv4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    let ip = ipv4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?;
    Some(Request { name: ip.to_canonical().to_string(), question: Question::Reverse })
}

/// The protocol's version, the type, the key's length and the key.
fn nscd_request(bytes: &[u8]) -> Option<Request> {
    const VERSION: i32 = 2;
    const BY_NAME: i32 = 4;
    const BY_NAME_V6: i32 = 5;
    const BY_ADDRESS: i32 = 6;
    const BY_ADDRESS_V6: i32 = 7;
    const ADDRESS_INFO: i32 = 14;
    let key = bytes.get(12..)?.get(..usize::try_from(word(bytes, 2)?).ok()?)?;
    match (word(bytes, 0)?, word(bytes, 1)?) {
        (VERSION, BY_NAME) => by_terminated_name(key, Question::Ipv4),
        (VERSION, BY_NAME_V6) => by_terminated_name(key, Question::Ipv6),
        (VERSION, ADDRESS_INFO) => by_terminated_name(key, Question::Address),
        (VERSION, BY_ADDRESS | BY_ADDRESS_V6) => by_address(key),
        _ => None,
    }
}

/// glibc reads the header by itself: the version, whether it was found, and at its end `h_errno`.
fn nscd_reply(header: &[u8]) -> Option<Reply> {
    const TRY_AGAIN: i32 = 2;
    const NO_RECOVERY: i32 = 3;
    const NO_DATA: i32 = 4;
    Some(Reply::Outcome(match (word(header, 1)?, i32::from_ne_bytes(*header.last_chunk()?)) {
        (..0, _) => return Some(Reply::Declined),
        (1.., _) => Resolution::Found,
        (0, TRY_AGAIN | NO_RECOVERY) => Resolution::Failed,
        (0, NO_DATA) => Resolution::NoRecord,
        (0, _) => Resolution::NoSuchName,
    }))
}

/// A Varlink message is JSON, and ends in a zero byte.
fn varlink<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    serde_json::from_slice(CStr::from_bytes_until_nul(bytes).ok()?.to_bytes()).ok()
}

fn resolved_request(bytes: &[u8]) -> Option<Request> {
    #[derive(Deserialize)]
    #[serde(tag = "method", content = "parameters")]
    enum Method {
        #[serde(rename = "io.systemd.Resolve.ResolveHostname")]
        Hostname { name: String, family: Option<i32> },
        #[serde(rename = "io.systemd.Resolve.ResolveAddress")]
        Address { address: Vec<u8> },
    }
    match varlink(bytes)? {
        Method::Hostname { name, family } => Some(by_name(
            &name,
            match family {
                Some(libc::AF_INET) => Question::Ipv4,
                Some(libc::AF_INET6) => Question::Ipv6,
                _ => Question::Address,
            },
        )),
        Method::Address { address } => by_address(&address),
    }
}

fn resolved_reply(bytes: &[u8]) -> Option<Resolution> {
    const NO_SUCH_NAME: u64 = 3;
    // A reply with many addresses is longer than what the kernel reports of it.
    let successes = [r#"{"parameters":{"addresses":"#, r#"{"parameters":{"names":"#];
    if successes.iter().any(|start| bytes.starts_with(start.as_bytes())) {
        return Some(Resolution::Found);
    }
    let Some(reply) = varlink::<serde_json::Value>(bytes) else {
        return bytes.starts_with(br#"{"error":"#).then_some(Resolution::Failed);
    };
    let Some(error) = reply["error"].as_str() else { return Some(Resolution::Found) };
    Some(match error.trim_start_matches("io.systemd.Resolve.") {
        "DNSError" if reply["parameters"]["rcode"] == NO_SUCH_NAME => Resolution::NoSuchName,
        "NoSuchResourceRecord" => Resolution::NoRecord,
        "NoNameServers" | "NetworkDown" => Resolution::NoResolver,
        "QueryTimedOut" | "MaxAttemptsReached" => Resolution::Unanswered,
        _ => Resolution::Failed,
    })
}

/// The header has the whole length and the command. An address follows its family and its length.
fn sssd_request(bytes: &[u8]) -> Option<Request> {
    const BY_NAME: i32 = 0x51;
    const BY_NAME_2: i32 = 0x52;
    const BY_ADDRESS: i32 = 0x53;
    let body = bytes.get(SSSD_HEADER_BYTES..usize::try_from(word(bytes, 0)?).ok()?)?;
    match word(bytes, 1)? {
        BY_NAME | BY_NAME_2 => by_terminated_name(body, Question::Address),
        BY_ADDRESS => by_address(body.get(8..)?),
        _ => None,
    }
}

/// The header's third word is an errno, and the body's first is the number of results.
fn sssd_reply(bytes: &[u8]) -> Option<Resolution> {
    if word(bytes, 2)? != 0 {
        return Some(Resolution::Failed);
    }
    let results = word(bytes.get(SSSD_HEADER_BYTES..)?, 0)?;
    Some(if results == 0 { Resolution::NoSuchName } else { Resolution::Found })
}

#[cfg(test)]
mod tests {
    use super::*;
    use NameService::{Nscd, Resolved, Sssd};

    fn message(words: &[i32], rest: &[u8]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_ne_bytes()).chain(rest.iter().copied()).collect()
    }

    fn json(text: &str) -> Vec<u8> {
        format!("{text}\0").into()
    }

    #[test]
    fn a_request_about_a_host_reads_back_whole_or_not_at_all() {
        let mapped = std::net::Ipv4Addr::new(10, 0, 0, 1).to_ipv6_mapped().octets();
        let method = |name, parameters| {
            json(&format!(r#"{{"method":"io.systemd.Resolve.{name}","parameters":{parameters}}}"#))
        };
        for (service, bytes, name, question) in [
            (Nscd, message(&[2, 14, 7], b"Node0.\0"), "node0", Question::Address),
            (Nscd, message(&[2, 4, 6], b"node0\0"), "node0", Question::Ipv4),
            (Nscd, message(&[2, 7, 16], &mapped), "10.0.0.1", Question::Reverse),
            (Sssd, message(&[22, 0x52, 0, 0], b"node0\0"), "node0", Question::Address),
            (Sssd, message(&[40, 0x53, 0, 0, 10, 16], &mapped), "10.0.0.1", Question::Reverse),
            (
                Resolved,
                method("ResolveHostname", r#"{"name":"node0","flags":0}"#),
                "node0",
                Question::Address,
            ),
            (
                Resolved,
                method("ResolveAddress", r#"{"address":[10,0,0,1],"family":2}"#),
                "10.0.0.1",
                Question::Reverse,
            ),
        ] {
            assert_eq!(request(service, &bytes), Some(Request { name: name.into(), question }));
            assert!((0..bytes.len()).all(|cut| request(service, &bytes[..cut]).is_none()));
        }
    }

    #[test]
    fn a_request_about_a_user_is_nothing() {
        assert_eq!(request(Nscd, &message(&[2, 0, 4], b"ada\0")), None);
        assert_eq!(request(Sssd, &message(&[20, 0x11, 0, 0], b"ada\0")), None);
    }

    #[test]
    fn each_reply_has_its_outcome() {
        let error = |name, parameters| {
            json(&format!(r#"{{"error":"io.systemd.Resolve.{name}","parameters":{parameters}}}"#))
        };
        for (service, bytes, outcome) in [
            (Nscd, message(&[2, 1, 1, 4, 6, 0], b""), Resolution::Found),
            (Nscd, message(&[2, 0, 0, 0, 0, 0], b""), Resolution::NoSuchName),
            (Nscd, message(&[2, 0, 0, 0, -1, -1, 0, 2], b""), Resolution::Failed),
            (Sssd, message(&[24, 0x52, 0, 0, 0, 0], b""), Resolution::NoSuchName),
            (Sssd, message(&[60, 0x52, 0, 0, 1, 0], b""), Resolution::Found),
            (Sssd, message(&[16, 0x52, libc::EIO, 0], b""), Resolution::Failed),
            (Resolved, br#"{"parameters":{"addresses":[{"ifi"#.into(), Resolution::Found),
            (Resolved, error("DNSError", r#"{"rcode":3}"#), Resolution::NoSuchName),
            (Resolved, error("DNSError", r#"{"rcode":2}"#), Resolution::Failed),
            (Resolved, error("NoNameServers", "{}"), Resolution::NoResolver),
        ] {
            assert_eq!(reply(service, &bytes), Some(Reply::Outcome(outcome)), "{bytes:?}");
        }
        assert_eq!(
            reply(Nscd, &message(&[2, -1, 0, 0, -1, -1, 0, -1], b"")),
            Some(Reply::Declined)
        );
        assert_eq!(reply(Sssd, &message(&[24, 0x52, 0, 0], b"")), None);
    }
}
