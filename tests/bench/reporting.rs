//! `ranksnoop report` on a large cluster's captures, against only reading them.

use std::fs;
use std::time::Instant;

use crate::statistics::{Estimate, heading};
use crate::support::cluster::Cluster;
use crate::support::{Lab, Program, RANKSNOOP};

const HOSTS: u32 = 1024;

struct Run {
    seconds: f64,
    mebibytes: f64,
    output: String,
}

fn run(lab: &Lab, arguments: &[&str]) -> Run {
    let peak = lab.path("peak");
    let program = Program::new(arguments).under(&["/usr/bin/time", "-q", "-f", "%M", "-o", &peak]);
    let started = Instant::now();
    let output = lab.command(0, &program).output().unwrap();
    Run {
        seconds: started.elapsed().as_secs_f64(),
        mebibytes: fs::read_to_string(peak).unwrap().trim().parse::<f64>().unwrap() / 1024.0,
        output: String::from_utf8(output.stdout).unwrap(),
    }
}

/// The folder of packed captures, in which host 77 has the fault.
fn generate(lab: &Lab, hosts: u32) -> String {
    let folder = lab.path(&hosts.to_string());
    fs::create_dir(&folder).unwrap();
    Cluster::write(hosts, 77, folder.as_ref());
    for file in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
        fs::write(&file, zstd::bulk::compress(&fs::read(&file).unwrap(), 3).unwrap()).unwrap();
    }
    folder
}

pub fn print(lab: &Lab, rounds: u32) {
    let (large, small) = (generate(lab, HOSTS), generate(lab, HOSTS / 10));
    let own = std::env::current_exe().unwrap();
    let commands = [
        [RANKSNOOP, "report", &large],
        [own.to_str().unwrap(), "--decode", &large],
        [RANKSNOOP, "report", &small],
    ];
    let runs: Vec<_> = (0..rounds).map(|_| commands.map(|command| run(lab, &command))).collect();
    let report = &runs[0][0].output;
    assert!(
        report.contains("error[loopback-advertised]") && report.contains("gpu-0077"),
        "{report}"
    );

    let over = |measure: fn(&[Run; 3]) -> f64| Estimate::of(runs.iter().map(measure));
    heading(&format!("A report on {HOSTS} hosts of 8 ranks"), &["Measure", "Value"]);
    println!("| Lines, with the fault named | {} |", report.lines().count());
    println!("| Seconds | {:.2} |", over(|[large, ..]| large.seconds));
    println!("| Peak memory, MiB | {:.0} |", over(|[large, ..]| large.mebibytes));
    println!(
        "| Times only decoding | {:.2} |",
        over(|[large, decode, _]| large.seconds / decode.seconds)
    );
    println!(
        "| Times a tenth of the hosts | {:.1} |",
        over(|[large, _, small]| large.seconds / small.seconds)
    );
}
