//! The few words of a command line that a capture may hold. Any other may be a secret, so nothing
//! is taken from a command line that is not understood.

use std::collections::BTreeMap;

use super::settings::{LONGEST_VALUE, without_credentials};
use ranksnoop_capture::Framework;

/// Python's options that take no value.
const PYTHON_SWITCHES: &str = "bBdEiIOPqRsStuvx";
const KEPT_FLAGS: [&str; 7] = [
    "master-addr",
    "master-port",
    "nnodes",
    "node-rank",
    "nproc-per-node",
    "rdzv-backend",
    "rdzv-endpoint",
];
const TORCHRUN_SWITCHES: [&str; 7] =
    ["m", "module", "no-python", "run-path", "standalone", "use-env", "virtual-local-rank"];
/// The others that take a value.
const TORCHRUN_OPTIONS: &str = "duplicate-stderr-filters duplicate-stdout-filters event-log-handler \
    local-addr local-ranks-filter log-dir log-line-prefix-template logs-specs max-restarts monitor-interval \
    numa-binding r rdzv-conf rdzv-id redirects role shutdown-timeout signals-to-handle start-method t tee";

/// The file or module that a Python interpreter runs, from /proc/PID/cmdline.
pub fn script(cmdline: &str) -> Option<String> {
    python(cmdline).map(|(script, _)| script.into())
}

/// What Python runs, and the arguments that it passes on.
fn python(cmdline: &str) -> Option<(&str, impl Iterator<Item = &str>)> {
    let mut arguments = cmdline.split('\0');
    let version = arguments.next()?.rsplit('/').next()?.strip_prefix("python")?;
    if !version.trim_end_matches(['d', 'm', 't']).chars().all(|c| c.is_ascii_digit() || c == '.') {
        return None;
    }
    let path = loop {
        let argument = arguments.next()?;
        let Some(letters) = argument.strip_prefix('-') else { break argument };
        let rest = letters.trim_start_matches(|letter| PYTHON_SWITCHES.contains(letter));
        let mut value = |joined| {
            Some(joined).filter(|text: &&str| !text.is_empty()).or_else(|| arguments.next())
        };
        match (letters, rest.split_at_checked(1)) {
            ("", _) => return None,
            ("-", _) => break arguments.next()?,
            ("-check-hash-based-pycs", _) => _ = value(""),
            (_, Some(("W" | "X", joined))) => _ = value(joined),
            (_, Some(("m", joined))) => {
                let module = value(joined)?;
                let plain = |c: char| c.is_alphanumeric() || "._-".contains(c);
                return (module.chars().all(plain)
                    && !module.starts_with('-')
                    && !module.is_empty())
                .then_some((module, arguments));
            }
            _ if rest.is_empty() => {}
            _ => return None,
        }
    };
    // `python TOKEN=X train.py` is a slip that people make.
    let name = path.rsplit('/').next()?;
    let plausible = name.ends_with(".py") && !name.contains('=') || !path.contains(['=', ' ']);
    (plausible && !name.is_empty() && !name.starts_with('-')).then_some((name, arguments))
}

/// A launcher's own options, if one runs. Those after its script are the script's.
pub fn launcher_flags(cmdline: &str, environ: &str) -> BTreeMap<String, String> {
    let Some((script, arguments)) = python(cmdline) else { return BTreeMap::new() };
    // Each option, and torchrun's name for it.
    let known: &[_] = match Framework::of_script(script) {
        Some(Framework::Torchrun) => return torchrun_flags(arguments, environ),
        Some(Framework::Accelerate) => &[
            ("main-process-ip", "master-addr"),
            ("main-process-port", "master-port"),
            ("num-machines", "nnodes"),
            ("machine-rank", "node-rank"),
        ],
        Some(Framework::DeepSpeed) => {
            &[("master-addr", "master-addr"), ("master-port", "master-port")]
        }
        Some(Framework::Paddle) => &[("master", "rdzv-endpoint"), ("nnodes", "nnodes")],
        Some(Framework::Ray) => &[("address", "rdzv-endpoint"), ("port", "master-port")],
        _ => &[],
    };
    flags_before_script(arguments, known)
}

/// For launchers with too many options to list. Only an address or a number is kept, since what is
/// taken for the launcher's could be the option of a script that has no `.py`.
fn flags_before_script<'a>(
    arguments: impl Iterator<Item = &'a str>,
    known: &[(&str, &str)],
) -> BTreeMap<String, String> {
    let is_script =
        |argument: &&str| argument.ends_with(".py") || ["-m", "--module", "--"].contains(argument);
    let words = arguments.take_while(|argument| !is_script(argument));
    let words: Vec<_> = words.flat_map(|argument| argument.splitn(2, '=')).collect();
    let flag = |pair: &[&str]| {
        let name = pair[0].strip_prefix("--")?.replace('_', "-");
        let (_, kept) = known.iter().find(|(own, _)| *own == name)?;
        let value = without_credentials(pair[1]);
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ".:-_[]".contains(c);
        (value.len() <= LONGEST_VALUE && value != "auto" && value.chars().all(is_plain))
            .then(|| (kept.to_string(), value.into()))
    };
    words.windows(2).filter_map(flag).collect()
}

/// Each has a variable for its default, as `PET_NNODES`.
fn torchrun_flags<'a>(
    mut arguments: impl Iterator<Item = &'a str>,
    environ: &str,
) -> BTreeMap<String, String> {
    let kept = |value| without_credentials(value).chars().take(LONGEST_VALUE).collect();
    let mut flags = BTreeMap::new();
    for name in KEPT_FLAGS {
        let variable = format!("PET_{}", name.to_uppercase().replace('-', "_"));
        flags.extend(
            crate::proc::variable(environ, &variable).map(|value| (name.into(), kept(value))),
        );
    }
    while let Some(option) = arguments.next().filter(|argument| argument.starts_with('-')) {
        let (name, joined) =
            option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value)));
        let name = name.trim_start_matches('-').replace('_', "-");
        if TORCHRUN_SWITCHES.contains(&&*name) {
            continue;
        }
        // argparse takes any unambiguous start of a long option.
        let options = || KEPT_FLAGS.into_iter().chain(TORCHRUN_OPTIONS.split(' '));
        let starting: Vec<_> = options().filter(|known| known.starts_with(&name)).collect();
        let known = options().find(|known| *known == name).or(match starting[..] {
            [only] => Some(only),
            _ => None,
        });
        // The word after an unknown option may be its value, or the script.
        let Some(value) = joined.or_else(|| known.and_then(|_| arguments.next())) else { break };
        if let Some(name) = known.filter(|name| KEPT_FLAGS.contains(name)) {
            flags.insert(name.into(), kept(value));
        }
    }
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cmdline(line: &str) -> String {
        line.replace(' ', "\0") + "\0"
    }

    #[test]
    fn a_script_is_named_as_python_finds_it() {
        for line in [
            "/bin/python3 -u /a/train --token secret",
            "python3.13t -X dev -m train secret",
            "python -mtrain --api-key secret",
            "python -um train secret",
            "python -OOumtrain secret",
            "python -uW ignore train secret",
            "python -Wignore::DeprecationWarning -Xfaulthandler train secret",
            "python --check-hash-based-pycs never -- train secret",
        ] {
            assert_eq!(script(&cmdline(line)).as_deref(), Some("train"), "{line}");
        }
        assert_eq!(script("python\0/my runs/lr=3/train.py\0").as_deref(), Some("train.py"));
    }

    #[test]
    fn nothing_is_named_when_in_doubt() {
        for line in [
            "python -uc login('secret')",
            "python -clogin() secret",
            "python - secret",
            "python --api-key secret",
            "python -k secret",
            "python -V secret",
            "python -m --token secret",
            "python -m",
            "python TOKEN=a/secret train.py",
            "python-tool secret",
            "curl secret",
        ] {
            assert_eq!(script(&cmdline(line)), None, "{line}");
        }
    }

    #[test]
    fn other_launchers_flags_take_torchruns_names() {
        let expected = [("master-addr".into(), "head".into()), ("nnodes".into(), "3".into())];
        let line = "python /bin/accelerate launch --multi_gpu --main_process_ip=head --num-machines 3 \
            --token secret t.py --main_process_port secret";
        assert_eq!(launcher_flags(&cmdline(line), ""), expected.into());
        let line = "python ray start --redis-password secret --address ray://ada:secret@head:1";
        assert_eq!(
            launcher_flags(&cmdline(line), ""),
            [("rdzv-endpoint".into(), "head:1".into())].into()
        );
    }

    #[test]
    fn only_torchruns_own_flags_pass() {
        let expected = [("nnodes".into(), "2".into()), ("rdzv-endpoint".into(), "head:1".into())];
        for line in [
            "python /bin/torchrun --rdzv_endpoint=head:1 --rdzv-id secret --nnodes 2 --standalone t.py --master-addr secret",
            "python -mtorch.distributed.run --nnode 2 -r 3 --new=1 --rdzv-e head:1 --newer t.py --master-addr secret",
        ] {
            assert_eq!(
                launcher_flags(&cmdline(line), "PET_NNODES=9\0"),
                expected.clone().into(),
                "{line}"
            );
        }
        assert!(launcher_flags(&cmdline("python t.py torchrun --nnodes secret"), "").is_empty());
        let environ = "PET_NNODES=2\0PET_RDZV_ENDPOINT=head:1\0PET_RDZV_ID=secret\0";
        assert_eq!(launcher_flags(&cmdline("python torchrun t.py"), environ), expected.into());
    }
}
