use crate::model::{Flow, JobRef, Model, Place, Process, Protocol};
use crate::rules::{Finding, Severity, by_job, words};
use ranksnoop_capture::NcclChannel;

rule! {
    /// NCCL sends its tensors over TCP, although the host has an active RDMA port.
    ///
    /// NCCL falls back to sockets in silence when it cannot load libibverbs or open a device. That is
    /// usual in a container whose image or launch line lacks one of them.
    ///
    /// **You may see** slow steps, and `Using network Socket` under `NCCL_DEBUG=INFO`.
    ///
    /// **How it is found.** Over 8 MiB pass on NCCL's data sockets to another host. The ports come from
    /// sysfs, and what the process lacks from its mapped libraries, its /dev and its settings. Without
    /// RDMA hardware it is only a note. It has been tested with a copy of sysfs, not with hardware.
    ///
    /// **Fix.** Give the process what it lacks, and set `NCCL_NET=IB` so that a fallback fails loudly.
    RdmaFallback
}

fn check(model: &Model) -> Vec<Finding> {
    let of_nccl = model.training_flows().filter(|(_, flow)| {
        matches!(model[flow.socket].protocol, Protocol::Nccl(None | Some(NcclChannel::Data)))
    });
    by_job(of_nccl).filter_map(|(job, flows)| finding(model, job, &flows)).collect()
}

/// Why the process cannot use RDMA, and the remedy.
fn obstacle(process: &Process) -> Option<(String, &'static str)> {
    let told_not_to =
        [("NCCL_IB_DISABLE", "1"), ("NCCL_NET", "socket")].into_iter().find_map(|(name, off)| {
            process.setting(name).filter(|value| value.eq_ignore_ascii_case(off)).map(|value| {
                (
                    format!("{name}={value} is set"),
                    "remove that setting, unless RDMA is meant to be off",
                )
            })
        });
    let lacking = process.facts.libraries.as_ref().and_then(|libraries| match (libraries.verbs, libraries.verbs_device) {
        (false, false) => Some(("it has neither loaded libibverbs nor a device in /dev/infiniband", "install libibverbs and its providers (rdma-core), and pass /dev/infiniband into the container")),
        (false, true) => Some(("it has not loaded libibverbs", "install libibverbs and its providers (rdma-core) where the job runs")),
        (true, false) => Some(("it has no device in /dev/infiniband", "pass the devices into the container (--device /dev/infiniband), or load the module ib_uverbs")),
        (true, true) => None,
    });
    told_not_to.or(lacking.map(|(cause, remedy)| (cause.into(), remedy)))
}

fn finding(model: &Model, job: JobRef, flows: &[&Flow]) -> Option<Finding> {
    let ports = |flow: &Flow| {
        model[model[flow.socket].host].facts.as_ref().map_or(&[][..], |facts| &facts.rdma_ports)
    };
    let obstacle_of = |flow: &Flow| obstacle(&model[model[flow.socket].owner?]);
    let flow =
        *flows.iter().min_by_key(|flow| (ports(flow).is_empty(), obstacle_of(flow).is_none()))?;
    let (socket, has_rdma) = (&model[flow.socket], !ports(flow).is_empty());
    let host = &model[socket.host].name;
    let mut finding = match has_rdma {
        true => Finding::new(
            model,
            job,
            flow.at,
            Severity::Warning,
            format!(
                "NCCL sends over TCP although {host} has the active RDMA port {}",
                ports(flow)[0]
            ),
        ),
        false => Finding::new(
            model,
            job,
            flow.at,
            Severity::Note,
            "NCCL is using sockets between hosts".into(),
        ),
    };
    let far = words::place(model, model.far_place(socket)?);
    finding.cite(
        model,
        flow.at,
        socket,
        format!(
            "sent {} to {far} on NCCL's data sockets, at {}",
            words::size(flow.totals.bytes),
            words::rate(flow.rate())
        ),
    );
    if let Some(Place::Host(peer)) = model.far_place(socket)
        && has_rdma
        && model[peer].facts.as_ref().is_some_and(|facts| facts.rdma_ports.is_empty())
    {
        finding.to_confirm = Some(format!(
            "no active RDMA port was seen on {far}, and both ends need one: run `ibstat` there"
        ));
    }
    let alike = flows.iter().filter(|other| {
        ports(other).is_empty() != has_rdma
            && obstacle_of(other).is_some() == obstacle_of(flow).is_some()
    });
    finding.blame(model, alike.map(|flow| model[flow.socket].host));
    (finding.cause, finding.fix) = match obstacle_of(flow) {
        _ if !has_rdma => (None, "none is needed".into()),
        _ if ports(flow).iter().all(|port| port.starts_with("rdmap") || port.starts_with("efa")) => (Some("NCCL uses an EFA device only through a plugin".into()), "install aws-ofi-nccl and libfabric where the job runs, and pass /dev/infiniband into the container".into()),
Some((cause, remedy)) => (Some(cause), format!("on {}, {remedy}. NCCL_NET=IB then makes a fallback fail loudly", words::list(finding.hosts.clone()))),
        None => (None, "run once with NCCL_NET=IB NCCL_DEBUG=INFO, which says why; check NCCL_IB_HCA and `ulimit -l`".into()),
    };
    Some(finding)
}
