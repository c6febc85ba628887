//! Changes captures by lines and by fields. Changing bytes would only give lines that are skipped.

use fastrand::Rng;
use serde_json::Value;

const NUMBERS: &[u64] =
    &[0, 1, 2, 255, 65535, 1 << 24, u32::MAX as u64, i64::MAX as u64, 1 << 63, u64::MAX];
const TEXTS: &[&str] = &[
    "",
    "0",
    "-1",
    "4294967295",
    "/",
    "é/é:é",
    "\x1b[2J\n|`<",
    "::",
    "0.0.0.0:0",
    "127.0.0.1:65535",
    "[::]:29500",
    "[::1]:29500",
    "9999-12-30T00:00:00Z",
    "-009999-01-03T00:00:00Z",
];

pub fn of(input: &[u8], seed: u64) -> Vec<u8> {
    let mut dice = Rng::with_seed(seed);
    let mut lines: Vec<Vec<u8>> = input.split(|byte| *byte == b'\n').map(Vec::from).collect();
    for _ in 0..dice.u8(1..8) {
        let (here, there) = (dice.usize(..lines.len()), dice.usize(..lines.len()));
        match dice.u8(..12) {
            0 => lines.swap(here, there),
            1 => lines.insert(here, lines[there].clone()),
            2 => drop(lines.drain(here + 1..lines.len().min(here + dice.usize(2..20)))),
            _ => {
                if let Some(line) = with_another_field(&lines[here], &lines, &mut dice) {
                    lines[here] = line;
                }
            }
        }
    }
    lines.join(&b'\n')
}

fn with_another_field(line: &[u8], lines: &[Vec<u8>], dice: &mut Rng) -> Option<Vec<u8>> {
    let mut event: Value = serde_json::from_slice(line).ok()?;
    let pointer = dice.choice(pointers(&event))?;
    let field = event.pointer_mut(&pointer)?;
    *field = match (&*field, dice.u8(..8)) {
        (_, 0) => Value::Null,
        (Value::Bool(flag), _) => (!flag).into(),
        (Value::Array(_), 1..3) => Value::Array(Vec::new()),
        (Value::Number(number), 1) => (number.as_u64()? ^ 1 << dice.u32(..40)).into(),
        (Value::Number(_), 2..5) => (*dice.choice(NUMBERS)?).into(),
        (Value::String(_), 1..4) => (*dice.choice(TEXTS)?).into(),
        // The same field of another line, which is how sockets and processes get mixed up.
        _ => (0..32).find_map(|_| {
            let other: Value = serde_json::from_slice(dice.choice(lines)?).ok()?;
            other.pointer(&pointer).cloned()
        })?,
    };
    serde_json::to_vec(&event).ok()
}

/// The JSON pointer of everything within `value`.
fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(name, child)| (name.clone(), child)).collect(),
        Value::Array(items) => (0..).map(|index: u32| index.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let below = |(name, child): (String, &Value)| {
        pointers(child).into_iter().chain([String::new()]).map(move |rest| format!("/{name}{rest}"))
    };
    children.into_iter().flat_map(below).collect()
}
