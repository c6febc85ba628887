//! The results of NCCL's collectives as its manual defines them, on f32. Ranks exchange their
//! inputs as files.

use std::fs;
use std::path::PathBuf;

use crate::board::Board;
use crate::collectives::{Collective, Kind, is_planted};
use crate::driver::checked;

const FLOAT32: i32 = 7;
const SUM: i32 = 0;

fn file(board: &Board, number: u64, rank: usize) -> PathBuf {
    board.folder.join(format!("{number}-{rank}"))
}

pub fn share(board: &Board, number: u64, call: &Collective) {
    assert_eq!((call.element, call.reduction), (FLOAT32, SUM));
    let bytes = 4 * call.count * if call.kind == Kind::ReduceScatter { board.size } else { 1 };
    let input = unsafe { std::slice::from_raw_parts(checked(call.from, bytes), bytes) };
    fs::write(file(board, number, board.rank), input).expect("a writable TMPDIR");
}

/// Every rank has shared its input by now.
pub fn compute(board: &Board, number: u64, call: &Collective) {
    let input = |rank| -> Vec<f32> {
        let bytes = fs::read(file(board, number, rank)).expect("each rank's input");
        bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect()
    };
    let inputs: Vec<_> = (0..board.size).map(input).collect();
    let sum = |index| inputs.iter().map(|input: &Vec<f32>| input[index]).sum::<f32>();
    let mut result: Vec<f32> = match call.kind {
        Kind::Reduce { root } if root != board.rank => return,
        Kind::AllReduce | Kind::Reduce { .. } => (0..call.count).map(sum).collect(),
        Kind::ReduceScatter => (board.rank * call.count..).take(call.count).map(sum).collect(),
        Kind::AllGather => inputs.concat(),
        Kind::Broadcast { root } => inputs[root].clone(),
    };
    if is_planted("NCCL_DOUBLE_CORRUPT", board, number) {
        *result.last_mut().expect("an element") += 1.0;
    }
    let bytes = 4 * result.len();
    unsafe { checked(call.to, bytes).copy_from(result.as_ptr().cast(), bytes) };
}
