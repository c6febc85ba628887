//! DNS: the question of a query, and how an answer came out. Records are not read.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::{Question, Resolution};

const HEADER_BYTES: usize = 12;
const LONGEST_LABEL: usize = 63;

#[derive(Debug, PartialEq)]
pub struct Packet {
    pub id: u16,
    /// For a reverse look-up, the address.
    pub name: String,
    pub question: Question,
    /// `None` for a query.
    pub resolution: Option<Resolution>,
}

pub fn packet(bytes: &[u8]) -> Option<Packet> {
    let number = |at: usize| Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    let (id, flags, answers) = (number(0)?, number(2)?, number(6)?);
    number(4).filter(|questions| *questions == 1)?;
    let (mut labels, mut at) = (Vec::new(), HEADER_BYTES);
    while let length @ 1.. = usize::from(*bytes.get(at)?) {
        let label = bytes.get(at + 1..at + 1 + length).filter(|_| length <= LONGEST_LABEL)?;
        labels.push(String::from_utf8_lossy(label).to_ascii_lowercase());
        at += 1 + length;
    }
    let question = match number(at + 1)? {
        1 => Question::Ipv4,
        28 => Question::Ipv6,
        12 => Question::Reverse,
        _ => Question::Other,
    };
    let resolution = (flags >> 15 == 1).then_some(match flags & 0xf {
        0 if answers > 0 => Resolution::Found,
        0 => Resolution::NoRecord,
        3 => Resolution::NoSuchName,
        _ => Resolution::Failed,
    });
    let name = reversed(&labels).map_or_else(|| labels.join("."), |ip| ip.to_string());
    Some(Packet { id, name, question, resolution })
}

/// The address in a name under `in-addr.arpa` or `ip6.arpa`.
fn reversed(labels: &[String]) -> Option<IpAddr> {
    let labels: Vec<_> = labels.iter().rev().map(String::as_str).collect();
    match &labels[..] {
        ["arpa", "in-addr", parts @ ..] => Some(parts.join(".").parse::<Ipv4Addr>().ok()?.into()),
        ["arpa", "ip6", digits @ ..] => Some(
            Ipv6Addr::from_bits(u128::from_str_radix(&digits.concat(), 16).ok()?).to_canonical(),
        ),
        _ => None,
    }
}
