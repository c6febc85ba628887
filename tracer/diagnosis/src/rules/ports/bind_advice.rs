//! What `port-in-use` and `port-race` both say of a failed bind.

use super::bind_conflict::Conflict;
use crate::model::{Model, Refusal, Socket};
use crate::rules::words::{self, count};
use crate::rules::{Confidence, Evidence, Finding};

impl Conflict<'_> {
    /// The finding without its fix. `history` tells how the holder came by the port.
    pub fn finding(&self, model: &Model, reason: &str, history: Vec<Evidence>) -> Finding {
        let Refusal { at, address, .. } = self.refusal;
        let subject = words::briefly(model, Some(self.process));
        let mut finding = Finding::new(
            model,
            self.job,
            at,
            self.severity,
            format!("{subject} could not bind port {}: {reason}", address.port()),
        );
        let may_have_let_go = |holder: &Socket| model[holder.host].was_blind(holder.opened, at);
        finding.confidence = Confidence::proven_if(!self.holder.is_some_and(may_have_let_go));
        if let Some((picker, gone)) =
            self.picker(model).and_then(|picker| Some((picker, picker.gone?)))
        {
            let action = format!(
                "was given port {} by bind(:0) and closed it again, {} before it was needed",
                address.port(),
                words::duration(at.since(gone))
            );
            finding.evidence.push(Evidence::by_owner(model, picker.opened, picker, action));
        }
        finding.evidence.extend(history);
        let times = if self.attempts > 1 {
            format!(" ({})", count(self.attempts, "attempt"))
        } else {
            String::new()
        };
        finding.evidence.push(Evidence::by_owner(
            model,
            at,
            self.socket,
            match self.refusal.by_calling {
                true => format!("called {address} to see whether it was free, and got through"),
                false => format!("tried to bind {address} and got EADDRINUSE{times}"),
            },
        ));
        if let Some(holder) = self.holder
            && let Some((left, status)) = holder
                .owner
                .filter(|owner| model[*owner].launch.is_none())
                .and_then(|owner| model[owner].exit)
        {
            finding.evidence.push(Evidence::by_owner(model, left, holder, status));
        }
        finding.sort_evidence();
        finding.blame(model, [self.socket].iter().chain(&self.others).map(|socket| socket.host));
        if !self.others.is_empty() {
            let others = self.others.iter().map(|socket| words::briefly(model, socket.owner));
            finding
                .consequences
                .push(format!("{} failed to bind the same port", words::list(others)));
        }
        finding
    }

    /// How to give the job another port, in the terms that it was given this one.
    pub fn move_to_another_port(&self, model: &Model) -> String {
        let (process, port, host) =
            (&model[self.process], self.refusal.address.port(), self.socket.host);
        let free = |other: &u16| {
            *other != port
                && !model[host].is_ephemeral(*other)
                && model.on_port(host, *other).next().is_none()
        };
        let Some(other) = (29500..32768).chain(1024..29500).find(free) else {
            return "give the job another port".into();
        };
        match process.setting("NCCL_COMM_ID").and_then(|id| id.rsplit_once(':')) {
            Some((root, _)) if process.port_in("NCCL_COMM_ID") == Some(port) => {
                format!(
                    "give the job another port on every host, such as NCCL_COMM_ID={}",
                    words::shell_word(&format!("{root}:{other}"))
                )
            }
            _ if process.meets_at(port) => {
                format!(
                    "give the job another port on every host, such as {}",
                    model.port_setting(self.process, other)
                )
            }
            _ => format!("give the job another port, such as {other}"),
        }
    }
}
