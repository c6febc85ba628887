//! What the firewalls at the two ends of an attempt do with its SYN.

use std::net::SocketAddr;

use super::firewall_match;
use super::firewall_syn::{Syn, Way};
use super::firewall_walk::{Position, Stop, Walk};
use crate::model::{HostRef, Model, Place};
use crate::rules::dials::Attempt;
use crate::rules::words;
use ranksnoop_capture::FirewallRule;
use ranksnoop_capture::firewall::{Target, Tool};

pub struct Path<'a> {
    pub near: Side<'a>,
    /// `None` if that host has no capture, or the SYN never leaves the near one.
    pub far: Option<Side<'a>>,
}

pub struct Side<'a> {
    pub host: HostRef,
    /// The likeliest of the rules that can stop the SYN here.
    pub suspect: Option<Suspect<'a>>,
    /// `None` in a capture without a rule set.
    pub(super) walk: Option<Walk<'a>>,
}

pub enum Suspect<'a> {
    Evaluated {
        stop: Stop<'a>,
        /// The dialler saw what it gives: an error for a reject, and silence for a drop.
        fits: bool,
    },
    /// Only its text is known, and not the rules before it.
    Text(&'a FirewallRule),
}

impl<'a> Path<'a> {
    pub fn of(model: &'a Model, attempt: &Attempt) -> Self {
        let (host, local) = (attempt.socket.host, attempt.socket.local);
        let source = (!local.ip().is_unspecified()).then_some(local);
        let is_looped = model[host].has(attempt.target.ip());
        let syn = Syn::new(&model[host], Way::Out, source, attempt.target).looped_if(is_looped);
        let near = Side::of(attempt, host, syn);
        let far = match attempt.far_place(model) {
            Place::Host(far) if !near.is_proven() => {
                let sent = near.walk.as_ref().map(|walk| &walk.syn);
                let source: Option<SocketAddr> = if attempt.is_behind_nat && far != host {
                    None
                } else {
                    sent.map_or(source, |syn| syn.source)
                };
                let mut syn =
                    Syn::new(&model[far], Way::In, source, attempt.target).looped_if(far == host);
                syn.destination = sent.map_or(syn.destination, |syn| syn.destination);
                Some(Side::of(attempt, far, syn))
            }
            _ => None,
        };
        Self { near, far }
    }

    /// The far side first.
    pub fn sides(&self) -> impl Iterator<Item = &Side<'a>> {
        self.far.iter().chain([&self.near])
    }
}

impl<'a> Side<'a> {
    fn of(attempt: &Attempt, host: HostRef, syn: Syn<'a>) -> Self {
        let rule_set = syn.host.facts.as_ref().and_then(|facts| facts.rule_set.as_ref());
        let hook = if syn.way == Way::Out { "output" } else { "input" };
        // An nft that was built without JSON gives only text, as earlier releases recorded.
        let is_unevaluated = |rule: &&FirewallRule| {
            rule_set.is_none_or(|rules| rules.partial && rule.tool == Tool::Nftables.name())
        };
        let (from, to) = (attempt.socket.local.ip(), attempt.target);
        // A chain's policy applies only after all of its rules.
        let by_text = (syn.host.firewall().filter(is_unevaluated))
            .filter(|rule| firewall_match::may_block(rule, hook, from, to))
            .min_by_key(|rule| {
                (
                    rule.hook.is_none(),
                    rule.text.starts_with("policy") || rule.text.starts_with("-P"),
                )
            });
        let walk = rule_set.map(|rule_set| Walk::through(rule_set, syn));
        let fits = |stop: &Stop| stop.rejects() == attempt.errno.is_some();
        let stops = walk.iter().flat_map(|walk| &walk.stops);
        let suspect = match stops.min_by_key(|stop| (!fits(stop), !stop.matches)) {
            Some(stop) => Some(Suspect::Evaluated { stop: *stop, fits: fits(stop) }),
            None => by_text.map(Suspect::Text),
        };
        Self { host, suspect, walk }
    }

    pub fn is_proven(&self) -> bool {
        matches!(self.suspect, Some(Suspect::Evaluated { stop, fits: true }) if stop.is_certain)
    }

    /// What to check, unless this host's firewall is either proven or cleared.
    pub fn doubt(&self, model: &Model) -> Option<String> {
        let (name, facts) = (&model[self.host].name, model[self.host].facts.as_ref());
        let is_listed = facts.is_some_and(|facts| {
            facts.firewall.is_some() && facts.rule_set.as_ref().is_none_or(|rules| !rules.partial)
        });
        Some(match (&self.suspect, self.walk.as_ref().and_then(|walk| walk.doubt)) {
            _ if self.is_proven() => return None,
            (Some(Suspect::Text(_)), _) if is_listed => {
                format!(
                    "record {name} again: its capture lacks the rules that come before this one"
                )
            }
            (Some(Suspect::Evaluated { stop, .. }), _) if stop.is_certain => {
                let (does, gives) =
                    if stop.rejects() { ("rejects", "an error") } else { ("drops", "silence") };
                format!(
                    "the rule on {name} {does}, which gives {gives}: check that the SYN gets that far"
                )
            }
            (_, Some(at)) => format!("on {name}, check what could not be evaluated: {}", quote(at)),
            (Some(_), None) if is_listed => {
                format!("check that the SYN reaches {name} with its addresses unchanged")
            }
            (None, None) if is_listed => return None,
            (_, None) => {
                format!(
                    "check the firewall of {name}, whose rules take root and `nft -j` to list in full"
                )
            }
        })
    }
}

impl Suspect<'_> {
    pub fn quote(&self) -> String {
        match self {
            Self::Evaluated { stop, .. } => quote(stop.at),
            Self::Text(rule) => words::firewall_rule(rule),
        }
    }
}

fn quote(Position { table, chain, rule, .. }: Position) -> String {
    let place = format!("{} table `{}`, chain `{}`", table.tool.name(), table.name, chain.name);
    match rule {
        Some(rule) if let Some(text) = &rule.text => format!("{place}: `{text}`"),
        Some(rule) if rule.then == Target::Unknown => {
            format!("{place}, which is not recorded in full")
        }
        Some(_) => place,
        None if table.tool == Tool::Nftables => format!("{place}: `policy drop;`"),
        None => format!("{place}: `-P {} DROP`", chain.name),
    }
}
