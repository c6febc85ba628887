//! Interfaces as links: their kinds, speeds, bonds and counters, and which one a route takes.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use netlink_packet_route::link::{InfoBond, InfoData, LinkAttribute, LinkInfo, LinkMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::netlink;
use ranksnoop_capture::{Bond, Link};

const ETHTOOL_GSET: u32 = 1;
const ETHTOOL_GDRVINFO: u32 = 3;

#[derive(Default)]
pub struct Entry {
    pub name: String,
    pub link: Link,
    pub bytes_sent: u64,
}

/// A connection that stays in the namespace that it was made in.
pub struct Links(netlink_sys::Socket);

impl Links {
    pub fn open() -> io::Result<Self> {
        netlink_sys::Socket::new(NETLINK_ROUTE).map(Self)
    }

    /// By index, without what [`Self::ask_driver`] adds.
    pub fn list(&self) -> BTreeMap<u32, Entry> {
        let mut messages = Vec::new();
        let listed = netlink::ask(
            &self.0,
            RouteNetlinkMessage::GetLink(LinkMessage::default()),
            true,
            |answer| {
                if let RouteNetlinkMessage::NewLink(message) = answer {
                    messages.push(message);
                }
            },
        );
        listed.unwrap_or_else(|error| log::debug!("cannot list the links: {error}"));
        let name = |message: &LinkMessage| {
            message.attributes.iter().find_map(|attribute| match attribute {
                LinkAttribute::IfName(name) => Some((message.header.index, name.clone())),
                _ => None,
            })
        };
        let names = messages.iter().filter_map(name).collect();
        messages.iter().map(|message| (message.header.index, entry(message, &names))).collect()
    }

    /// The index of the interface that a packet with these addresses leaves by.
    pub fn route(&self, from: IpAddr, to: IpAddr) -> Option<u32> {
        let (family, bits) =
            if to.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
        let mut request = RouteMessage::default();
        request.header.address_family = family;
        (request.header.source_prefix_length, request.header.destination_prefix_length) =
            (bits, bits);
        request.attributes =
            vec![RouteAttribute::Source(from.into()), RouteAttribute::Destination(to.into())];
        let mut index = None;
        netlink::ask(&self.0, RouteNetlinkMessage::GetRoute(request), false, |answer| {
            if let RouteNetlinkMessage::NewRoute(route) = answer {
                index = route.attributes.iter().find_map(|attribute| match attribute {
                    RouteAttribute::Oif(index) => Some(*index),
                    _ => None,
                });
            }
        })
        .ok()?;
        index
    }

    pub fn ask_driver(&self, entry: &mut Entry) {
        let speed = self
            .ethtool(&entry.name, ETHTOOL_GSET)
            .map(|set| u32::from_le_bytes([set[12], set[13], set[28], set[29]]));
        entry.link.speed = speed.filter(|speed| ![0, 0xffff, u32::MAX].contains(speed));
        let name = |info: [u8; 256]| {
            Some(std::ffi::CStr::from_bytes_until_nul(&info[4..36]).ok()?.to_string_lossy().into())
        };
        entry.link.driver = self.ethtool(&entry.name, ETHTOOL_GDRVINFO).and_then(name);
    }

    fn ethtool(&self, interface: &str, command: u32) -> Option<[u8; 256]> {
        let mut data = [0; 256];
        data[..4].copy_from_slice(&command.to_ne_bytes());
        let mut request = libc::ifreq {
            ifr_name: [0; libc::IFNAMSIZ],
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: data.as_mut_ptr().cast() },
        };
        for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes())
        {
            *slot = byte as _;
        }
        // SAFETY: both commands only read, into a struct that is smaller than `data`.
        (unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } == 0)
            .then_some(data)
    }
}

fn entry(message: &LinkMessage, names: &BTreeMap<u32, String>) -> Entry {
    let mut entry = Entry::default();
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => entry.name.clone_from(name),
            LinkAttribute::Mtu(mtu) => entry.link.mtu = Some(*mtu),
            LinkAttribute::Controller(index) => entry.link.member_of = names.get(index).cloned(),
            LinkAttribute::Link(index) => entry.link.parent = names.get(index).cloned(),
            LinkAttribute::Stats64(counters) => entry.bytes_sent = counters.tx_bytes,
            LinkAttribute::LinkInfo(infos) => infos.iter().for_each(|info| match info {
                LinkInfo::Kind(kind) => entry.link.kind = Some(kind.to_string()),
                LinkInfo::Data(InfoData::Bond(settings)) => entry.link.bond = Some(bond(settings)),
                _ => {}
            }),
            _ => {}
        }
    }
    // A veth's other end is no parent, and an index in another namespace means nothing here.
    let elsewhere = message
        .attributes
        .iter()
        .any(|attribute| matches!(attribute, LinkAttribute::LinkNetNsId(_)));
    entry.link.parent.take_if(|_| elsewhere || entry.link.kind.as_deref() == Some("veth"));
    entry
}

fn bond(settings: &[InfoBond]) -> Bond {
    let mut bond = Bond::default();
    for setting in settings {
        match setting {
            InfoBond::Mode(mode) => bond.mode = mode.to_string(),
            InfoBond::XmitHashPolicy(policy) => bond.hash_policy = policy.to_string(),
            _ => {}
        }
    }
    bond
}
