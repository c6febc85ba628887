//! One direction of a connection, with holes where the kernel reported no bytes.

use bytes::{Buf, BytesMut};

use super::Chunk;

/// A message that needs more than this in memory is given up.
const MOST_HELD: usize = 4 << 20;
/// So is one with more holes than this, since each call walks them.
const MOST_RUNS: usize = 1024;

/// Why a read gave nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Short {
    NotYet,
    /// The bytes fall in a hole, or make no sense.
    Never,
}

#[derive(Default)]
pub struct Stream {
    /// Runs of known bytes by offset, in order.
    runs: Vec<(u64, BytesMut)>,
    /// The offset of the first byte not yet consumed.
    position: u64,
    end: u64,
}

impl Stream {
    pub fn push(&mut self, chunk: Chunk) {
        let held: usize = self.runs.iter().map(|(_, run)| run.len()).sum();
        let length = chunk.length.min(u64::MAX - chunk.offset);
        let bytes = &chunk.bytes[..chunk.bytes.len().min(length as usize)];
        let has_room = held < MOST_HELD && self.runs.len() < MOST_RUNS;
        if chunk.offset >= self.end && has_room && !bytes.is_empty() {
            match self.runs.last_mut() {
                Some((start, run)) if *start + run.len() as u64 == chunk.offset => {
                    run.extend_from_slice(bytes);
                }
                _ => self.runs.push((chunk.offset, bytes.into())),
            }
        }
        self.end = self.end.max(chunk.offset + length);
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// The known bytes that the stream begins with.
    pub fn start(&self) -> &[u8] {
        self.known_from(0)
    }

    fn known_from(&self, offset: u64) -> &[u8] {
        let after = self.runs.partition_point(|(start, _)| *start <= offset);
        let run = after.checked_sub(1).map(|index| &self.runs[index]);
        run.and_then(|(start, run)| run.get((offset - start) as usize..)).unwrap_or_default()
    }

    pub fn cursor(&self) -> Cursor<'_> {
        Cursor { stream: self, position: self.position }
    }

    pub fn consume_to(&mut self, position: u64) {
        self.position = position;
        self.runs.retain_mut(|(start, run)| {
            let consumed = position.saturating_sub(*start).min(run.len() as u64);
            run.advance(consumed as usize);
            *start += consumed;
            !run.is_empty()
        });
    }
}

pub struct Cursor<'a> {
    stream: &'a Stream,
    pub position: u64,
}

impl<'a> Cursor<'a> {
    /// Steps over `length` bytes and gives as many of the first as are known.
    pub fn skip(&mut self, length: u64) -> Result<&'a [u8], Short> {
        let after = self.position.checked_add(length).ok_or(Short::Never)?;
        if after > self.stream.end {
            return Err(Short::NotYet);
        }
        let known = self.stream.known_from(self.position);
        self.position = after;
        Ok(&known[..known.len().min(length as usize)])
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Short> {
        self.skip(N as u64)?.try_into().map_err(|_| Short::Never)
    }

    /// A length or count, which makes no sense above `most`.
    pub fn count(&mut self, most: u64) -> Result<u64, Short> {
        Some(u64::from_le_bytes(self.array()?)).filter(|count| *count <= most).ok_or(Short::Never)
    }
}
