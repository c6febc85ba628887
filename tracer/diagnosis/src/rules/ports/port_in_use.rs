use super::bind_conflict::{self, Claim, Conflict};
use crate::model::Model;
use crate::rules::{Evidence, Finding, words};

rule! {
    /// The job could not bind a port, because another process holds it on purpose.
    ///
    /// The usual holder is a leftover of an earlier run, or a second job with the same default
    /// port. Other ranks then talk to the holder and may hang without any error. torchrun's c10d
    /// rendezvous hides the failure and becomes a client of the holder too.
    ///
    /// **You may see** `Address already in use`, `EADDRINUSE`, NCCL's `Call to bind failed`, or
    /// `Ping failed, invalid value returned from server` on the other ranks.
    ///
    /// **How it is found.** A `bind` or `listen` fails with EADDRINUSE and the process does not get
    /// over it, by binding elsewhere or by being answered as a client. The holder comes from the
    /// recorded calls, or from a snapshot if it is older than the recording.
    ///
    /// **Fix.** Give the job another port, or end the holder if it is a leftover of yours.
    PortInUse
}

fn check(model: &Model) -> Vec<Finding> {
    let deliberate = bind_conflict::conflicts(model)
        .into_iter()
        .filter(|conflict| conflict.claim(model) == Claim::Deliberate);
    deliberate.map(|conflict| finding(model, &conflict)).collect()
}

fn finding(model: &Model, conflict: &Conflict) -> Finding {
    let (port, another) = (conflict.refusal.address.port(), conflict.move_to_another_port(model));
    let Some((holder, key)) = conflict.holder.and_then(|holder| Some((holder, holder.owner?)))
    else {
        let fix = format!(
            "{another}. `sudo ss -tanp 'sport = :{port}'` shows a holder that is still there"
        );
        return Finding {
            fix,
            ..conflict.finding(
                model,
                "it is taken, by a process that could not be identified",
                Vec::new(),
            )
        };
    };
    let process = &model[key];
    let state = match (holder.listening, holder.remote) {
        (Some(_), _) => format!("listening on {}", holder.local),
        (None, Some(remote)) => format!("connected from {} to {remote}", holder.local),
        (None, None) => format!("bound to {}, without listening", holder.local),
    };
    let history = match holder.found {
        Some(_) => {
            let age = words::duration(conflict.refusal.at.since(process.started));
            let action = format!(
                "was already {state}; it belongs to uid {} and had run for {age}",
                process.facts.uid
            );
            Evidence::by_owner(model, holder.opened.min(conflict.refusal.at), holder, action)
        }
        None => Evidence::by_owner(
            model,
            holder.opened,
            holder,
            format!("took the port and was {state}"),
        ),
    };
    let reason = format!(
        "{} holds it",
        if key == conflict.process {
            "its own other socket".into()
        } else {
            words::briefly(model, Some(key))
        }
    );
    let same_launch = process.launch.is_some() && process.launch == model[conflict.process].launch;
    let fix = match process.exit.is_some() || holder.gone.is_some() {
        _ if same_launch => format!(
            "only one socket of the job may serve port {port}: check that just one process is rank 0, or give each its own port"
        ),
        true => format!("{another}. The holder has let go since, so a retry may work too"),
        false => format!(
            "{another}; or end pid {} on {} if it is a leftover of yours",
            process.facts.pid, model[holder.host].name
        ),
    };
    Finding { fix, ..conflict.finding(model, &reason, vec![history]) }
}
