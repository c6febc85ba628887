//! Aliases for addresses that keep every subnet and the order.
//!
//! The addresses form a binary tree. A bit at which the tree forks is kept, and any other bit comes
//! from a fixed pattern. So two aliases share as many leading bits as their originals and compare
//! the same way, which decides who dials in Gloo, and nothing but the tree's shape is left.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Ranges that mean the same everywhere. An alias stays inside its range, and no other enters it.
const RANGES: [(IpAddr, u8); 14] = [
    (v4(0, 0), 8),
    (v4(10, 0), 8),
    (v4(100, 64), 10),
    (v4(127, 0), 8),
    (v4(169, 254), 16),
    (v4(172, 16), 12),
    (v4(192, 168), 16),
    (v4(224, 0), 3),
    (v6(0), 96),
    (v6(0x2000), 3),
    (v6(0xfc00), 7),
    (v6(0xfe80), 10),
    (v6(0xfe80), 64),
    (v6(0xff00), 8),
];
/// Each fills an address's bytes. The next is tried when an alias is one of the real addresses.
const PATTERNS: [u8; 6] = [0x15, 0x2a, 0x49, 0x66, 0x93, 0xd4];

const fn v4(first: u8, second: u8) -> IpAddr {
    IpAddr::V4(Ipv4Addr::new(first, second, 0, 0))
}

const fn v6(first: u16) -> IpAddr {
    IpAddr::V6(Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, 0))
}

/// One address, or a network, of which only the first `length` bits count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Block {
    pub address: IpAddr,
    length: u8,
}

impl Block {
    /// `10.1.2.0/24` is a network, and `10.1.2.3/24` an address in one.
    pub fn new(address: IpAddr, length: Option<u8>) -> Self {
        let whole = Self { address, length: if address.is_ipv4() { 32 } else { 128 } };
        let is_network = |length: &u8| *length < whole.length && whole.bits() << length == 0;
        length.filter(is_network).map_or(whole, |length| Self { address, length })
    }

    /// With the first bit at the top in both families.
    fn bits(self) -> u128 {
        match self.address {
            IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
            IpAddr::V6(ip) => ip.to_bits(),
        }
    }

    fn with_bits(self, bits: u128) -> Self {
        let address = match self.address {
            IpAddr::V4(_) => Ipv4Addr::from_bits((bits >> 96) as u32).into(),
            IpAddr::V6(_) => Ipv6Addr::from_bits(bits).into(),
        };
        Self { address, ..self }
    }

    /// Whether it says nothing about a site: loopback, wildcard, IPv4 multicast or a mask.
    fn is_universal(self) -> bool {
        match self.address {
            IpAddr::V4(ip) => matches!(ip.octets()[0], 0 | 127 | 224..),
            IpAddr::V6(ip) => ip.is_loopback() || ip.is_unspecified(),
        }
    }

    /// The IPv4 address inside `::ffff:10.1.2.3`.
    fn unmapped(self) -> Self {
        match self.address.to_canonical() {
            inner if inner != self.address => Self::new(inner, self.length.checked_sub(96)),
            _ => self,
        }
    }
}

pub struct Addresses(HashMap<Block, Block>);

impl Addresses {
    pub fn of(blocks: &BTreeSet<Block>) -> Self {
        let blocks: BTreeSet<_> =
            blocks.iter().map(|block| block.unmapped()).filter(|b| !b.is_universal()).collect();
        let real = |aliases: &HashMap<Block, Block>| {
            aliases.values().filter(|alias| blocks.contains(alias)).count()
        };
        let tries = PATTERNS.iter().map(|pattern| aliases(&blocks, *pattern));
        Self(tries.min_by_key(real).unwrap_or_default())
    }

    /// `block` is one of those that [`Self::of`] was given.
    pub fn alias(&self, block: Block) -> Block {
        let inner = block.unmapped();
        match self.0.get(&inner).map(|alias| alias.address) {
            None => block,
            Some(IpAddr::V4(ip)) if inner != block => {
                Block { address: ip.to_ipv6_mapped().into(), ..block }
            }
            Some(address) => Block { address, ..block },
        }
    }
}

/// A way down the tree.
struct Branch {
    block: Block,
    is_range: bool,
    alias: u128,
}

fn aliases(blocks: &BTreeSet<Block>, pattern: u8) -> HashMap<Block, Block> {
    let ranges = RANGES.map(|(address, length)| (Block { address, length }, true));
    let mut branches: Vec<_> = (blocks.iter().map(|block| (*block, false)).chain(ranges))
        .map(|(block, is_range)| Branch { block, is_range, alias: 0 })
        .collect();
    branches.sort_by_key(|branch| branch.block);
    for family in
        branches.chunk_by_mut(|a, b| a.block.address.is_ipv4() == b.block.address.is_ipv4())
    {
        descend(family.iter_mut().collect(), 0, u128::from_be_bytes([pattern; 16]));
    }
    let own = branches.iter().filter(|branch| !branch.is_range);
    own.map(|branch| (branch.block, branch.block.with_bits(branch.alias))).collect()
}

/// `branches` agree in their first `depth` bits.
fn descend(mut branches: Vec<&mut Branch>, depth: u8, pattern: u128) {
    branches.retain(|branch| branch.block.length > depth);
    if branches.is_empty() {
        return;
    }
    let bit = 1 << (127 - depth);
    let in_range = branches.iter().any(|branch| branch.is_range);
    let (ones, zeros): (Vec<_>, Vec<_>) =
        branches.into_iter().partition(|branch| branch.block.bits() & bit != 0);
    let keep = in_range || !ones.is_empty() && !zeros.is_empty();
    for mut side in [zeros, ones] {
        for branch in &mut side {
            branch.alias |= bit & if keep { branch.block.bits() } else { pattern };
        }
        descend(side, depth + 1, pattern);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Near the edges of the special ranges, and near each other.
    fn address() -> impl Strategy<Value = IpAddr> {
        let first = prop::sample::select(vec![1, 10, 11, 126, 127, 128, 169, 172, 192, 223]);
        let second = prop::sample::select(vec![0, 16, 168, 253, 254, 255]);
        let top = prop::sample::select(vec![0x2001, 0xfd00, 0xfe80, 0xfec0, 0xff02]);
        prop_oneof![
            (first, second, 0..3u8, any::<u8>()).prop_map(|(a, b, c, d)| [a, b, c, d].into()),
            (top, 0..3u16, any::<u16>()).prop_map(|(a, b, c)| [a, 0, 0, b, 0, 0, 0, c].into()),
        ]
    }

    fn class(ip: IpAddr) -> [bool; 4] {
        let (local, private) = match ip {
            IpAddr::V4(ip) => (ip.is_link_local(), ip.is_private()),
            IpAddr::V6(ip) => (ip.is_unicast_link_local(), ip.is_unique_local()),
        };
        [ip.is_loopback(), ip.is_multicast(), local, private]
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn subnets_order_and_class_are_kept(ips in prop::collection::vec(address(), 1..24)) {
            let blocks: BTreeSet<_> = ips.iter().map(|ip| Block::new(*ip, None)).collect();
            let aliases = Addresses::of(&blocks);
            let shared = |a: Block, b: Block| (a.bits() ^ b.bits()).leading_zeros();
            for (a, b) in blocks.iter().flat_map(|a| blocks.iter().map(move |b| (*a, *b))) {
                let (x, y) = (aliases.alias(a), aliases.alias(b));
                prop_assert_eq!(class(x.address), class(a.address));
                prop_assert_eq!(x.cmp(&y), a.cmp(&b));
                if a.length == b.length {
                    prop_assert_eq!(shared(x, y), shared(a, b));
                }
            }
        }
    }

    #[test]
    fn an_address_that_looks_like_an_alias_is_replaced_too() {
        let block = Block::new([10, 21, 21, 21].into(), None);
        assert_ne!(Addresses::of(&[block].into()).alias(block), block);
    }
}
