//! PyTorch's TCPStore, and PaddlePaddle's. Requests have no overall length, so decoding starts at a boundary.
//!
//! Keys are kept. Values are dropped, but for the few that say where to connect.

use std::collections::VecDeque;

use super::stream::{Cursor, Short, Stream};
use super::{gloo, nccl};
use crate::{Message, Pid, Rendezvous, StoreOp};

const MAGIC: u32 = 0x3c85_f7ce;
/// Every client adds 1 to it.
const ARRIVALS_KEY: &str = "init/";
const LONGEST_KEY: u64 = 4096;
const LONGEST_VALUE: u64 = 1 << 32;
const MOST_KEYS: u64 = 1 << 20;
const KEPT_KEYS: usize = 4;
const KEPT_KEY_CHARACTERS: usize = 256;
const MOST_UNANSWERED: usize = 64;
/// A message equal to one of this many before it is a poll, and is not repeated.
const POLL_MEMORY: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    /// PyTorch from 2.2, which opens with VALIDATE.
    Validating,
    /// 2.1, whose opcodes are one lower. Earlier releases pass for it until they delete a key.
    Early,
    /// Up to 2.0, where 7 is WATCH_KEY and 8 is DELETE_KEY.
    Watching,
    /// Opcodes and statuses have four bytes, and a request has one key.
    Paddle,
}

pub struct Session {
    dialect: Dialect,
    unanswered: VecDeque<(StoreOp, Vec<String>)>,
    recent: VecDeque<Message>,
    asking: Progress,
    answering: Progress,
}

/// The keys already read of a message that is still arriving. To start again at each call would
/// take quadratic time.
#[derive(Default)]
struct Progress {
    keys: Vec<String>,
    values: Vec<Message>,
    /// Where the last of those keys, or its value, ends.
    position: u64,
}

struct Request {
    op: StoreOp,
    keys: Vec<String>,
    stored: Vec<Message>,
}

impl Session {
    pub fn recognise(client: &Stream) -> Result<Self, Short> {
        let dialect = match *client.start() {
            [] | [_] => return Err(Short::NotYet),
            [0, first, ..] if first == MAGIC as u8 => Dialect::Validating,
            [0, 0, ..] => Dialect::Paddle,
            _ => Dialect::Early,
        };
        let mut progress = Progress::default();
        let keys = match request(&mut client.cursor(), dialect, &mut progress) {
            Err(Short::NotYet) if !progress.keys.is_empty() => progress.keys,
            first => first?.keys,
        };
        let store_key = |key: &String| key.starts_with('/') || key == ARRIVALS_KEY;
        if dialect == Dialect::Validating || keys.first().is_some_and(store_key) {
            Ok(Self {
                dialect,
                unanswered: VecDeque::new(),
                recent: VecDeque::new(),
                asking: Progress::default(),
                answering: Progress::default(),
            })
        } else {
            Err(Short::Never)
        }
    }

    /// Decodes all that is complete. After a hole it starts again at the next call.
    pub fn advance(
        &mut self,
        client: &mut Stream,
        server: &mut Stream,
        repeats: bool,
        out: &mut Vec<Message>,
    ) {
        // An APPEND has a value after its key, and no reply.
        let is_answered = self.unanswered.is_empty() && server.cursor().skip(1).is_ok();
        if self.dialect == Dialect::Early && is_answered && client.cursor().array() == Ok([8]) {
            self.dialect = Dialect::Watching;
        }
        let mut found = Vec::new();
        let in_step = self.requests(client, &mut found) == Short::NotYet
            && self.replies(server, &mut found) == Short::NotYet
            && self.unanswered.len() <= MOST_UNANSWERED;
        if !in_step {
            self.unanswered.clear();
            (self.asking, self.answering) = Default::default();
            client.consume_to(client.end());
        }
        if self.unanswered.is_empty() {
            server.consume_to(server.end());
        }
        for message in found {
            if repeats || !self.recent.contains(&message) {
                // A new wait must be seen to end, even with an answer like an earlier one.
                if let Message::StoreRequest {
                    op: asked @ (StoreOp::Wait | StoreOp::Barrier),
                    keys,
                    ..
                } = &message
                {
                    self.recent.retain(|earlier| {
                        !matches!(earlier, Message::StoreReply { op, key, .. } if op == asked && key.as_ref() == keys.first())
                    });
                }
                self.recent.truncate(POLL_MEMORY - 1);
                self.recent.push_front(message.clone());
                out.push(message);
            }
        }
    }

    fn requests(&mut self, client: &mut Stream, out: &mut Vec<Message>) -> Short {
        loop {
            let mut cursor = client.cursor();
            let next = request(&mut cursor, self.dialect, &mut self.asking);
            let Request { op, keys, stored } = match next {
                Ok(request) => request,
                Err(short) => return short,
            };
            client.consume_to(cursor.position);
            let kept = keys.iter().take(KEPT_KEYS).cloned().collect();
            out.push(Message::StoreRequest { op, keys: kept, key_count: keys.len() as u32 });
            out.extend(stored);
            if !matches!(op, StoreOp::Validate | StoreOp::Set | StoreOp::Append | StoreOp::MultiSet)
            {
                self.unanswered.push_back((op, keys));
            }
        }
    }

    fn replies(&mut self, server: &mut Stream, out: &mut Vec<Message>) -> Short {
        while let Some((op, keys)) = self.unanswered.front() {
            let mut cursor = server.cursor();
            let next = reply(&mut cursor, self.dialect, *op, keys, &mut self.answering);
            let (found, fetched) = match next {
                Ok(reply) => reply,
                Err(short) => return short,
            };
            // A wait that is cancelled has no reply of its own: this one is the cancellation's.
            if found || !matches!(op, StoreOp::Wait | StoreOp::Barrier) {
                server.consume_to(cursor.position);
            }
            out.push(Message::StoreReply { op: *op, key: keys.first().cloned(), found });
            out.extend(fetched);
            self.unanswered.pop_front();
        }
        Short::NotYet
    }
}

fn operation(cursor: &mut Cursor, dialect: Dialect) -> Result<StoreOp, Short> {
    use StoreOp::*;
    let (by_opcode, [opcode]): (&[_], _) = match dialect {
        Dialect::Validating => (
            &[
                Validate, Set, CompareSet, Get, Add, Check, Wait, NumKeys, Delete, Append,
                MultiGet, MultiSet, CancelWait, Ping, Unknown, Unknown, Unknown, Unknown, Barrier,
            ],
            cursor.array()?,
        ),
        Dialect::Watching => {
            (&[Set, CompareSet, Get, Add, Check, Wait, NumKeys, Unknown, Delete], cursor.array()?)
        }
        Dialect::Early => (
            &[
                Set, CompareSet, Get, Add, Check, Wait, NumKeys, Delete, Append, MultiGet,
                MultiSet, CancelWait,
            ],
            cursor.array()?,
        ),
        Dialect::Paddle => match cursor.array()? {
            [opcode, 0, 0, 0] => (&[Add, Get, Check, Set, Wait], [opcode]),
            _ => return Err(Short::Never),
        },
    };
    by_opcode.get(usize::from(opcode)).copied().filter(|op| *op != Unknown).ok_or(Short::Never)
}

fn request(
    cursor: &mut Cursor,
    dialect: Dialect,
    progress: &mut Progress,
) -> Result<Request, Short> {
    use StoreOp::*;
    let op = operation(cursor, dialect)?;
    let key_count = match op {
        _ if dialect == Dialect::Paddle => 1,
        Validate | Ping | NumKeys | CancelWait => 0,
        Check | Wait | MultiGet | MultiSet => cursor.count(MOST_KEYS)?,
        _ => 1,
    };
    cursor.position = cursor.position.max(progress.position);
    for _ in progress.keys.len() as u64..key_count {
        let key = key(cursor, dialect)?;
        match op {
            Set | MultiSet => progress.values.extend(value(cursor, &key, true)?),
            Append => drop(value(cursor, &key, true)?),
            CompareSet => drop((value(cursor, &key, true)?, value(cursor, &key, true)?)),
            Add | Barrier => drop(cursor.skip(8)?),
            _ => {}
        }
        progress.keys.push(key);
        progress.position = cursor.position;
    }
    let Progress { keys, values, .. } = std::mem::take(progress);
    let mut request = Request { op, keys, stored: values };
    if matches!(op, Validate | Ping) {
        let number = u32::from_le_bytes(cursor.array()?);
        if op == Validate && number != MAGIC {
            return Err(Short::Never);
        }
        request.stored.extend((op == Ping).then_some(Message::StoreClient { pid: Pid(number) }));
    }
    Ok(request)
}

/// Whether the keys were there, and the addresses among the values.
fn reply(
    cursor: &mut Cursor,
    dialect: Dialect,
    op: StoreOp,
    keys: &[String],
    progress: &mut Progress,
) -> Result<(bool, Vec<Message>), Short> {
    let mut fetched = Vec::new();
    match op {
        StoreOp::Get | StoreOp::MultiGet | StoreOp::CompareSet => {
            cursor.position = cursor.position.max(progress.position);
            for key in &keys[progress.keys.len()..] {
                progress.values.extend(value(cursor, key, false)?);
                progress.keys.push(key.clone());
                progress.position = cursor.position;
            }
            fetched = std::mem::take(progress).values;
        }
        // STOP_WAIT is 1, READY 2 and NOT_READY 3.
        StoreOp::Check | StoreOp::Wait if dialect == Dialect::Paddle => {
            return match u32::from_le_bytes(cursor.array()?) {
                status @ 1..=3 => Ok((status != 3, fetched)),
                _ => Err(Short::Never),
            };
        }
        StoreOp::Check | StoreOp::Wait | StoreOp::Barrier | StoreOp::CancelWait => {
            return match cursor.array()? {
                [status @ (0 | 1)] => Ok((status == 0, fetched)),
                _ => Err(Short::Never),
            };
        }
        // The client's pid, echoed. Anything larger is another protocol's answer.
        StoreOp::Ping if u32::from_le_bytes(cursor.array()?) > 1 << 22 => return Err(Short::Never),
        StoreOp::Ping => {}
        StoreOp::Add if keys.first().is_some_and(|key| key == ARRIVALS_KEY) => {
            fetched.push(Message::StoreArrivals { count: u64::from_le_bytes(cursor.array()?) });
        }
        _ => drop(cursor.skip(8)?),
    }
    Ok((true, fetched))
}

fn key(cursor: &mut Cursor, dialect: Dialect) -> Result<String, Short> {
    let length = cursor.count(LONGEST_KEY)?;
    let bytes = cursor.skip(length)?;
    let text = str::from_utf8(bytes).map_err(|_| Short::Never)?;
    if bytes.len() as u64 != length || text.contains(char::is_control) {
        return Err(Short::Never);
    }
    // PaddlePaddle's count has the prefix that PyTorch gives only to a user's keys.
    let is_count = dialect == Dialect::Paddle && text.strip_prefix('/') == Some(ARRIVALS_KEY);
    Ok(if is_count { ARRIVALS_KEY } else { text }.chars().take(KEPT_KEY_CHARACTERS).collect())
}

fn value(cursor: &mut Cursor, key: &str, stored: bool) -> Result<Option<Message>, Short> {
    let length = cursor.count(LONGEST_VALUE)?;
    let known = cursor.skip(length)?;
    let last_part = key.rsplit('/').next().unwrap_or(key);
    let value = if matches!(last_part, "MASTER_ADDR" | "MASTER_PORT") {
        let name_like = |byte: &u8| byte.is_ascii_alphanumeric() || b".:-_[]".contains(byte);
        (length <= 255 && known.iter().all(name_like))
            .then(|| Rendezvous::Name { text: String::from_utf8_lossy(known).into() })
    } else {
        let ranked = last_part.parse::<u32>().is_ok();
        gloo::published(known, length)
            .filter(|_| ranked)
            .or_else(|| nccl::unique_id(key, known, length))
    };
    Ok(value.map(|value| Message::StoreValue { key: key.into(), stored, value }))
}
