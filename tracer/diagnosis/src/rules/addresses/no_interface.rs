use std::collections::BTreeSet;

use ranksnoop_capture::{Framework, Interface};

use super::interface_advice::{self, AffectedHosts};
use crate::adapters::{gloo, mpi, nccl};
use crate::model::{JobRef, Library, Model, Moment, Place, ProcessRef, Socket};
use crate::rules::{Confidence, Finding, Severity, words};
use crate::waits::On;

rule! {
    /// The interface setting matches nothing on this host, so the library gives up.
    ///
    /// Hosts of one cluster often name their interfaces differently. A value from an nccl.conf that
    /// was saved on Windows ends in a carriage return, which NCCL before 2.30 takes for part of the name.
    ///
    /// **You may see** NCCL's `no socket interface found`, or Gloo's `Unable to find address for`.
    ///
    /// **How it is found.** A rank fails without having opened a listener for the library, and
    /// `NCCL_SOCKET_IFNAME`, `GLOO_SOCKET_IFNAME` or Open MPI's `btl_tcp_if_include` at its launch
    /// fits no interface that has an address.
    /// It is `likely` unless the job is seen to use that library.
    ///
    /// **Fix.** Set the variable to one of the interfaces that the host has.
    NoInterface
}

fn check(model: &Model) -> Vec<Finding> {
    let jobs = model.job_refs().filter(|job| !model.succeeded(*job));
    let of_job = |job| {
        let findings = [Library::Nccl, Library::Gloo, Library::Mpi]
            .map(|library| finding(model, job, library));
        findings.into_iter().flatten().min_by_key(|finding| finding.confidence)
    };
    jobs.filter_map(of_job).collect()
}

fn usable(model: &Model, process: ProcessRef) -> impl Iterator<Item = &Interface> {
    let all = model[model[process].host].interfaces().iter();
    all.filter(|interface| !interface.addresses.is_empty())
}

/// When the process failed, if the setting kept it from using the library.
fn failure(model: &Model, key: ProcessRef, library: Library) -> Option<Moment> {
    let (process, value) = (&model[key], model[key].setting(library.interface_variable())?);
    let ending =
        model.ending_of(key).filter(|ending| ending.is_failure() && !ending.status.is_sigkill())?;
    let names = || usable(model, key).map(|interface| interface.name.as_str());
    let mut joinings = process.member.iter().flat_map(|member| &member.joinings);
    let (could_use, fits) = match library {
        Library::Nccl => (
            (process.nccl().is_some() || nccl::was_given_id(model, key))
                && !model.sockets_of(key).any(Socket::listens_like_nccl),
            value.is_empty() || names().any(|name| nccl::selects(value, name)),
        ),
        Library::Mpi => (
            process.framework == Some(Framework::OpenMpi) && is_confined_to_tcp(model, key),
            usable(model, key).any(|interface| mpi::selects(value, interface)),
        ),
        Library::Gloo => (
            process.has_torch() && process.member.is_some(),
            gloo::interfaces_in(value).all(|wanted| names().any(|name| name == wanted)),
        ),
    };
    let is_known = !process.undecoded
        && model[process.host].facts.is_some()
        && !model[process.host].has_gap(process.started, ending.at);
    let gave_up_waiting =
        model.waits_of(model.job_of(key)?).any(|wait| wait.waiters.contains(&key));
    let has_used_it = joinings.any(|joining| joining.library == library);
    let has_other_reason = gave_up_waiting || has_used_it || process.is_agent;
    (could_use && is_known && !fits && !has_other_reason).then_some(ending.at)
}

/// Whether a rank of MPI's needed TCP to reach another host, and made no connection.
fn is_confined_to_tcp(model: &Model, key: ProcessRef) -> bool {
    let (process, Some(job)) = (&model[key], model.job_of(key)) else { return false };
    model[job].launches.iter().any(|launch| model[*launch].host != process.host)
        && model[process.host].facts.as_ref().is_some_and(|host| host.rdma_ports.is_empty())
        && !model.sockets_of(key).any(|socket| socket.protocol.is_training())
}

fn finding(model: &Model, job: JobRef, library: Library) -> Option<Finding> {
    let failures =
        model[job].processes.iter().filter_map(|key| Some((failure(model, *key, library)?, *key)));
    let failures: BTreeSet<_> = failures.collect();
    let &(at, key) = failures.first()?;
    let is_for_it = |on: &On| match on {
        On::Address(wanted, _) => *wanted == library,
        On::Group(index) => model.groups[*index].library == library,
        _ => false,
    };
    let is_awaited = model.waits_of(job).any(|wait| is_for_it(&wait.on));
    // A rank that has another library's group, or could have, may have failed of anything.
    let has_no_other = match library {
        Library::Nccl => !model[key].has_torch(),
        Library::Gloo => model[key].nccl().is_none(),
        Library::Mpi => false,
    };
    let uses_another =
        model.adverts.iter().any(|advert| advert.job == job && advert.library != library);
    let was_given_it = library == Library::Nccl && nccl::was_given_id(model, key);
    if uses_another && !is_awaited {
        return None;
    }

    let (process, host, variable) =
        (&model[key], &model[model[key].host], library.interface_variable());
    let value = process.setting(variable)?;
    let summary =
        format!("{variable}={} matches no interface on {}", words::shell_word(value), host.name);
    let mut finding = Finding::new(model, job, process.started, Severity::Error, summary);
    finding.confidence = Confidence::proven_if(is_awaited || was_given_it || has_no_other);
    let source = process.facts.nccl_conf.get(variable).map_or("its environment", |set| &set.file);
    finding.cite_process(
        model,
        process.started,
        key,
        format!("was started with that value in {source}"),
    );
    let ending = model.ending_of(key)?;
    finding.cite_process(
        model,
        at,
        key,
        format!("{ending}, without having listened for {library}"),
    );
    let listed =
        usable(model, key).map(|one| format!("{} ({})", one.name, one.addresses[0].address));
    let ends_badly =
        if value.ends_with('\r') { "the value ends in a carriage return, and " } else { "" };
    finding.cause = Some(format!("{ends_badly}{} has {}", host.name, words::list(listed)));
    let hosts = failures.iter().map(|(_, key)| model[*key].host);
    let affected: AffectedHosts =
        hosts.map(|host| (model[host].name.clone(), Some(Place::Host(host)))).collect();
    finding.hosts = affected.keys().cloned().collect();
    finding.fix = interface_advice::fix(model, job, &[library], &affected, process.host);
    Some(finding)
}
