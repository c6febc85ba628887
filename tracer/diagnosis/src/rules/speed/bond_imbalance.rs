use super::network_bound::is_saturated;
use crate::model::{Flow, JobRef, Model, Protocol};
use crate::rules::words::{self, count, shell_word};
use crate::rules::{Finding, Severity, by_job};
use ranksnoop_capture::{Bond, Interface};

rule! {
    /// A bond gives the job one member's speed, because its traffic is too few flows to spread.
    ///
    /// A bond keeps each flow on one member. Gloo opens one connection for each pair of ranks, and NCCL
    /// few. Under balance-xor and 802.3ad the hash policy says what a flow is, and by default that is a
    /// pair of hosts. balance-alb and balance-tlb place each peer's address on one member.
    ///
    /// **You may see** two bonded NICs that are no faster than one.
    ///
    /// **How it is found.** The job saturates a path that leaves by a bond, while at least half of the
    /// members that are up carry almost nothing. active-backup is meant to do that, and is not reported.
    /// Under balance-alb and balance-tlb, each member beyond the number of peers counts as idle.
    ///
    /// **Fix.** Add connections, and use a mode and a policy that tell connections apart by their ports.
    BondImbalance
}

/// A member with less than this share of the busiest one's bytes is idle.
const IDLE_BELOW: u64 = 10;

struct Case<'a> {
    flow: &'a Flow,
    interface: &'a Interface,
    bond: &'a Bond,
    members: Vec<(&'a String, u64)>,
}

fn balances_by_peer(bond: &Bond) -> bool {
    ["balance-alb", "balance-tlb"].contains(&&*bond.mode)
}

fn check(model: &Model) -> Vec<Finding> {
    let cases = model.training_flows().filter_map(|(job, flow)| Some((job, case(model, flow)?)));
    by_job(cases).filter_map(|(job, cases)| finding(model, job, &cases)).collect()
}

fn case<'a>(model: &'a Model, flow: &'a Flow) -> Option<Case<'a>> {
    let host = &model[model[flow.socket].host];
    let interface = host
        .interface(host.interface(flow.totals.members.keys().next()?)?.link.member_of.as_ref()?)?;
    let bond = interface
        .link
        .bond
        .as_ref()
        .filter(|bond| !["active-backup", "broadcast"].contains(&&*bond.mode))?;
    let up = flow
        .totals
        .members
        .iter()
        .filter(|(name, _)| host.interface(name).is_some_and(|member| member.up));
    let members: Vec<_> = up.map(|(name, bytes)| (name, *bytes)).collect();
    let most = members.iter().map(|(_, bytes)| *bytes).max()?;
    let idle = members.iter().filter(|(_, bytes)| *bytes < most / IDLE_BELOW).count();
    // These modes may move a peer every ten seconds, which evens out the totals and adds no speed.
    let peers = || {
        model
            .flows
            .iter()
            .filter(|other| other.is_bulk() && model[other.socket].host == model[flow.socket].host)
            .count()
    };
    let idle =
        if balances_by_peer(bond) { idle.max(members.len().saturating_sub(peers())) } else { idle };
    (idle * 2 >= members.len() && is_saturated(model, flow)).then_some(Case {
        flow,
        interface,
        bond,
        members,
    })
}

fn finding(model: &Model, job: JobRef, cases: &[Case]) -> Option<Finding> {
    let Case { flow, interface, bond, members } = cases.first()?;
    let (socket, name) = (&model[flow.socket], shell_word(&interface.name));
    let summary = format!(
        "the job's traffic leaves members of {} ({}) on {} idle",
        interface.name, bond.mode, model[socket.host].name
    );
    let mut finding = Finding::new(model, job, flow.at, Severity::Warning, summary);
    let shares = words::list(
        members.iter().map(|(member, bytes)| format!("{member} {}", words::size(*bytes))),
    );
    let far = words::place(model, model.far_place(socket)?);
    finding.cite(
        model,
        flow.at,
        socket,
        format!(
            "sent to {far} at {} over {}; the members carried: {shares}",
            words::rate(flow.rate()),
            count(flow.totals.flows, "connection")
        ),
    );
    finding.blame(model, cases.iter().map(|case| model[case.flow.socket].host));

    let wanted = members.len() * 4;
    let more_flows = match socket.protocol {
        Protocol::Gloo => {
            let through = shell_word(
                &vec![flow.totals.interface.as_deref().unwrap_or(&interface.name); wanted]
                    .join(","),
            );
            format!(
                "set GLOO_SOCKET_IFNAME={through}, which gives each pair a connection for each entry, used by concurrent collectives in turn"
            )
        }
        _ => format!("set NCCL_SOCKET_NTHREADS={} NCCL_NSOCKS_PERTHREAD=4", members.len().min(16)),
    };
    let by_ports = bond.hash_policy.ends_with("3+4");
    let hash_by_ports = format!("`sudo ip link set {name} type bond xmit_hash_policy layer3+4`");
    let (cause, change) = match balances_by_peer(bond) {
        true => (
            format!(
                "{} balances by peer, so traffic between two hosts is on one member at a time in at least one direction, whatever the hash policy",
                bond.mode
            ),
            format!(
                "have {name} rebuilt as 802.3ad or balance-xor with xmit_hash_policy layer3+4, on the switch too, and "
            ),
        ),
        _ if by_ports => (
            format!(
                "its hash policy {} spreads connections, and there are too few",
                bond.hash_policy
            ),
            String::new(),
        ),
        _ => (
            format!(
                "its hash policy {} puts all traffic between two hosts on one member",
                bond.hash_policy
            ),
            format!("run {hash_by_ports}, have the switch hash ports too, and "),
        ),
    };
    (finding.cause, finding.fix) =
        (Some(cause), format!("on {}, {change}{more_flows}", words::list(finding.hosts.clone())));
    Some(finding)
}
