//! A table while it is being read, when chains are still known by name.

use std::collections::HashMap;

use ranksnoop_capture::firewall::{Chain, ChainRule, Condition, Hook, Table, Target, Tool};

use super::conditions::is_decidable;

pub struct Draft {
    pub table: Table,
    positions: HashMap<String, usize>,
}

impl Draft {
    pub fn new(tool: Tool, name: &str) -> Self {
        let table = Table { tool, name: name.into(), chains: Vec::new() };
        Self { table, positions: HashMap::new() }
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.positions.get(name).copied()
    }

    /// The position of a chain, which is added if it is new.
    pub fn declare(&mut self, name: &str) -> usize {
        *self.positions.entry(name.into()).or_insert_with(|| {
            self.table.chains.push(Chain { name: name.into(), ..Chain::default() });
            self.table.chains.len() - 1
        })
    }

    pub fn append(
        &mut self,
        chain: usize,
        when: Condition,
        then: Target,
        text: impl FnOnce() -> Option<String>,
    ) {
        if when != Condition::NEVER {
            let is_quotable = then.stops() || then == Target::Unknown || !is_decidable(&when);
            let text = if is_quotable { text() } else { None };
            self.table.chains[chain].rules.push(ChainRule { when, then, text });
        }
    }
}

/// `None` for forwarding, which a host's own packets never pass.
pub fn hook(name: &str) -> Option<Hook> {
    serde_json::from_value(name.to_ascii_lowercase().into()).ok()
}

/// All NAT chains of a hook run at one priority, whatever they ask for.
pub fn nat_priority(hook: Hook) -> i32 {
    if matches!(hook, Hook::Prerouting | Hook::Output) { -100 } else { 100 }
}
