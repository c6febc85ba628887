//! Which relay a failed attempt went through, and what to ask for.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use super::{Trial, inventory};
use ranksnoop_diagnosis::model::{Model, RelayPath, Socket};
use ranksnoop_diagnosis::rules::{
    between::{relay, relay_advice},
    words,
};

/// The relay's socket on each attempt that went through one, by the attempt's address.
pub type Relays<'a> = HashMap<SocketAddr, &'a Socket>;

pub fn relays(model: &Model) -> Relays<'_> {
    let on_relay_path = |relay_path: &RelayPath| {
        relay::culprit(model, relay_path, None).zip(relay_path.address(model))
    };
    model
        .relay_paths
        .iter()
        .filter_map(on_relay_path)
        .map(|(inbound, address)| (address, inbound))
        .collect()
}

/// The relays' sockets on the trial's failed attempts.
pub fn blamed<'a>(trial: &'a Trial, relays: &'a Relays<'a>) -> impl Iterator<Item = &'a Socket> {
    let failed = trial.tally.attempts.iter().filter(|(_, problem)| problem.is_some());
    failed.filter_map(|(address, _)| relays.get(address).copied())
}

pub fn exclusions(trials: &[Trial], model: &Model, relays: &Relays) -> Vec<String> {
    let mut by_relay = std::collections::BTreeMap::new();
    let mut unexplained = BTreeSet::new();
    for trial in trials.iter().filter(|trial| trial.tally.failures() > 0) {
        match blamed(trial, relays).find_map(|socket| Some((socket, &model[socket.owner?]))) {
            Some((socket, process)) => {
                let entry = by_relay.entry(words::program(process)).or_insert((
                    socket,
                    process,
                    BTreeSet::new(),
                ));
                entry.2.insert(trial.tally.attempts[0].0.ip().to_string());
            }
            None => unexplained.extend([trial.path.clone()]),
        }
    }
    let mut asks = Vec::new();
    for (name, (socket, process, addresses)) in by_relay {
        let product = inventory::product_of(&process.facts.name)
            .map_or(String::new(), |product| format!(" ({product})"));
        asks.push(format!(
            "in {name}{product}, exclude TCP to {} and to the other training hosts from traffic filtering, or exclude the training \
             program. All other protection can stay on. How it gets in the path: {}",
            words::list(addresses),
            relay_advice::mechanism(model, socket)
        ));
    }
    if !unexplained.is_empty() {
        asks.push(format!(
            "no process on this host was seen in the path of {}. Read the other host's audit, if there is one, and ask that TCP on \
             these paths pass any firewall and the items below untouched",
            words::list(unexplained)
        ));
    }
    asks
}
