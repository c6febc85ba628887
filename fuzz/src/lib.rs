//! What must hold for any input.

pub mod diagnosis;
pub mod files;
pub mod mutation;
pub mod traffic;
