//! One workload under every tracer, interleaved.

use aya::sys::{Stats, enable_stats};

use crate::statistics::{Estimate, heading, median};
use crate::support::Lab;
use crate::trial::{Tracer, Trial};
use crate::workloads::Workload;

/// The other tools are slow to measure, and get one round in this many.
fn period(tracer: Tracer) -> u32 {
    match tracer {
        Tracer::Trace | Tracer::Strace | Tracer::StraceSeccomp => 4,
        Tracer::Bpftrace => 2,
        _ => 1,
    }
}

pub struct Comparison<'a> {
    pub lab: &'a Lab,
    pub title: &'a str,
    pub rounds: u32,
    pub tracers: &'a [Tracer],
    pub workload: Workload,
}

impl Comparison<'_> {
    pub fn print(&self) {
        // For each tracer and round: its time, and the same round's untraced time.
        let mut pairs = vec![Vec::new(); self.tracers.len()];
        let mut untraced = Vec::new();
        for round in 0..self.rounds {
            let mut order = [&[Tracer::Untraced], self.tracers].concat();
            order.retain(|tracer| round % period(*tracer) == 0);
            fastrand::shuffle(&mut order);
            let times: Vec<_> =
                order.into_iter().map(|tracer| (tracer, self.time(tracer))).collect();
            let of = |wanted| times.iter().find(|(tracer, _)| *tracer == wanted).map(|run| run.1);
            untraced.extend(of(Tracer::Untraced));
            for (tracer, pairs) in self.tracers.iter().zip(&mut pairs) {
                pairs.extend(of(*tracer).zip(of(Tracer::Untraced)));
            }
        }
        heading(
            &format!("{}: {:.0} ns untraced", self.title, median(&untraced)),
            &["Tracer", "Rounds", "Times untraced", "Added, ns", "Time in BPF programs"],
        );
        for (tracer, pairs) in self.tracers.iter().zip(pairs) {
            println!(
                "| {} | {} | {} | {:.0} | {} |",
                tracer.name(),
                pairs.len(),
                Estimate::of(pairs.iter().map(|(traced, bare)| traced / bare)),
                Estimate::of(pairs.iter().map(|(traced, bare)| traced - bare)),
                self.in_programs(*tracer).unwrap_or_default()
            );
        }
    }

    fn time(&self, tracer: Tracer) -> f64 {
        let mut trial = Trial::start(self.lab, tracer, &self.workload);
        trial.begin();
        let took = trial.took();
        trial.finish();
        took.each
    }

    /// In a run of its own, since counting slows the programs.
    fn in_programs(&self, tracer: Tracer) -> Option<String> {
        if matches!(tracer, Tracer::Strace | Tracer::StraceSeccomp) {
            return None;
        }
        let mut trial = Trial::start(self.lab, tracer, &self.workload);
        let (counting, before) = (enable_stats(Stats::RunTime).unwrap(), trial.program_time()?);
        trial.begin();
        let took = trial.took();
        drop(counting);
        let share = (trial.program_time()? - before) / took.all;
        trial.finish();
        Some(format!("{:.2}%, {:.0} ns", share * 100.0, share * took.each))
    }
}
