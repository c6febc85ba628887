//! Where the running kernel keeps the members of its structs, from its BTF.

use std::collections::HashMap;
use std::fmt;

use btfparse::{ErrorKind, Offset, Readable, TypeInformation, TypeVariant};
use ranksnoop_ebpf::{Bits, Member};

/// What is not understood of a kernel's layout. Its programs would read the wrong bytes, and so
/// record nothing or nonsense.
#[derive(Debug, PartialEq)]
pub struct UnknownLayout(pub String);

impl fmt::Display for UnknownLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UnknownLayout {}

type Result<T> = std::result::Result<T, UnknownLayout>;

pub struct Types {
    all: TypeInformation,
    /// `id_of` will not do: functions and variables share names with these structs.
    structs: HashMap<String, Vec<u32>>,
}

/// A member as one kernel has it.
struct Place {
    name: String,
    first_bit: u32,
    width: u32,
    is_bit_field: bool,
}

impl Types {
    pub fn parse(btf: &[u8]) -> Result<Self> {
        let all = TypeInformation::new(&InMemory(btf)).map_err(|error| {
            UnknownLayout(format!("its BTF is unreadable: {}", error.message()))
        })?;
        let mut structs: HashMap<String, Vec<u32>> = HashMap::new();
        for (id, variant) in all.get() {
            if let TypeVariant::Struct(found) = variant
                && let Some(name) = found.name()
            {
                structs.entry(name.clone()).or_default().push(*id);
            }
        }
        Ok(Self { all, structs })
    }

    pub fn has_tracepoint(&self, name: &str) -> bool {
        self.all.id_of(&format!("btf_trace_{name}")).is_some()
    }

    fn ids(&self, owner: &str) -> impl Iterator<Item = u32> {
        self.structs.get(owner).into_iter().flatten().copied()
    }

    pub fn size(&self, owner: &str) -> Result<u32> {
        let size = self.ids(owner).find_map(|id| self.all.size_of(id).ok());
        size.map(|size| size as u32).ok_or_else(|| UnknownLayout(format!("it has no {owner}")))
    }

    fn find(&self, owner: &str, paths: &[&str]) -> Result<Place> {
        let at = |path: &&str| {
            let (kind, offset) =
                self.ids(owner).find_map(|id| self.all.offset_of(id, path).ok())?;
            let (first_bit, width, is_bit_field) = match offset {
                Offset::ByteOffset(bytes) => {
                    (bytes * 8, self.all.size_of(kind).ok()? as u32 * 8, false)
                }
                Offset::BitOffsetAndSize(first, width) => (first, width, true),
            };
            Some(Place { name: format!("{owner}.{path}"), first_bit, width, is_bit_field })
        };
        let missing = || UnknownLayout(format!("it has no {owner}.{}", paths.join(" or ")));
        paths.iter().find_map(at).ok_or_else(missing)
    }

    /// Of a member from which `size` bytes are read. On a little-endian machine the first bytes of
    /// a wider number are that number.
    pub fn offset(&self, owner: &str, paths: &[&str], size: usize) -> Result<u32> {
        let Place { name, first_bit, width, is_bit_field } = self.find(owner, paths)?;
        if is_bit_field {
            return Err(UnknownLayout(format!("{name} is a bit-field")));
        }
        if width < size as u32 * 8 {
            return Err(UnknownLayout(format!("{name} has {} bytes, not {size}", width / 8)));
        }
        Ok(first_bit / 8)
    }

    pub fn bits(&self, Member { owner, paths }: Member) -> Result<Bits> {
        let Place { name, first_bit, width, .. } = self.find(owner, paths)?;
        let shift = first_bit % 8;
        if width == 0 || shift + width > u16::BITS {
            return Err(UnknownLayout(format!("{name} does not lie within two bytes")));
        }
        let mask = u16::MAX >> (u16::BITS - width);
        Ok(Bits { offset: first_bit / 8, shift: shift as u16, mask })
    }
}

struct InMemory<'a>(&'a [u8]);

impl Readable for InMemory<'_> {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer
            .copy_from_slice(bytes.ok_or_else(|| btfparse::Error::new(ErrorKind::EOF, "cut off"))?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ranksnoop_ebpf::{BIT_FIELDS, BitField};

    use super::*;

    /// BTF with one `struct sock` of `unsigned int`s: each one's name, first bit and, if it is a
    /// bit-field, width.
    fn sock(members: &[(&str, u32, u32)]) -> Types {
        let mut strings = b"\0unsigned int\0sock\0".to_vec();
        let (integer, with_bit_fields) = (1 << 24, 1 << 31 | 4 << 24);
        let mut types = vec![1, integer, 4, 32, 14, with_bit_fields | members.len() as u32, 64];
        for (name, first_bit, width) in members {
            types.extend([strings.len() as u32, 1, width << 24 | first_bit]);
            strings.extend(name.bytes().chain([0]));
        }
        let length = types.len() as u32 * 4;
        let header = [0x0001_eb9f, 24, 0, length, length, strings.len() as u32];
        let words = header.into_iter().chain(types).flat_map(u32::to_ne_bytes);
        Types::parse(&Vec::from_iter(words.chain(strings))).unwrap()
    }

    #[test]
    fn rhel_8s_bit_fields_read_without_their_neighbours() {
        let types = sock(&[("sk_userlocks", 36, 4), ("sk_protocol", 40, 8), ("sk_type", 48, 16)]);
        let tcp_stream = [0xff, 0xff, 0xff, 0xff, 0xff, 6, 1, 0, 0xff];
        let read = |member| {
            let Bits { offset, shift, mask } = types.bits(member).unwrap();
            u16::from_le_bytes(*tcp_stream[offset as usize..].first_chunk().unwrap()) >> shift
                & mask
        };
        assert_eq!(read(BIT_FIELDS[BitField::SockProtocol as usize]), 6);
        assert_eq!(read(BIT_FIELDS[BitField::SockType as usize]), 1);
        assert_eq!(read(Member { owner: "sock", paths: &["sk_userlocks"] }), 15);
    }

    #[test]
    fn a_member_is_found_under_its_older_name() {
        assert_eq!(sock(&[("old", 64, 0)]).offset("sock", &["new", "old"], 4), Ok(8));
    }

    #[test]
    fn a_member_that_would_be_misread_is_named() {
        let types = sock(&[("sk_err", 0, 12), ("sk_socket", 32, 0), ("sk_protocol", 68, 16)]);
        let complaints = [
            types.offset("sock", &["sk_err"], 4).unwrap_err(),
            types.offset("sock", &["sk_socket"], 8).unwrap_err(),
            types.offset("sock", &["sk_shutdown"], 1).unwrap_err(),
            types.bits(BIT_FIELDS[BitField::SockProtocol as usize]).unwrap_err(),
        ];
        assert_eq!(
            complaints.map(|complaint| complaint.0),
            [
                "sock.sk_err is a bit-field",
                "sock.sk_socket has 4 bytes, not 8",
                "it has no sock.sk_shutdown",
                "sock.sk_protocol does not lie within two bytes",
            ]
        );
    }
}
