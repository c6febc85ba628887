//! The bytes of PyTorch's TCPStore protocol.

use std::io::{self, Read};

pub const GREETING: [u8; 5] = [0, 0xce, 0xf7, 0x85, 0x3c];
pub const SET: u8 = 1;
pub const GET: u8 = 3;
pub const WAIT: u8 = 6;
const LONGEST: u64 = 16 << 20;

pub fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

pub fn read_array<const N: usize>(source: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes).map(|()| bytes)
}

pub fn read_sized(source: &mut impl Read) -> io::Result<Vec<u8>> {
    let length = u64::from_le_bytes(read_array(source)?);
    if length > LONGEST {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; length as usize];
    source.read_exact(&mut bytes).map(|()| bytes)
}
