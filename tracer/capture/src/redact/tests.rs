use super::Kind::*;
use super::*;

/// Redacts texts together, as it would a capture's.
fn redacted<const N: usize>(texts: [(Kind, &str); N]) -> [String; N] {
    let mut survey = Survey::default();
    texts.iter().for_each(|(kind, text)| survey.learn_text(text, *kind));
    let mut aliases = survey.aliases();
    texts.map(|(kind, text)| aliases.text(text, kind))
}

#[track_caller]
fn become_these<const N: usize>(cases: [(Kind, &str, &str); N]) {
    let after = redacted(cases.map(|(kind, before, _)| (kind, before)));
    assert_eq!(after, cases.map(|(.., after)| after));
}

#[test]
fn names_keep_their_relations() {
    become_these([
        (Hosts, "Gpu-10.Acme.com", "host6.domain1.com"),
        (Hosts, "gpu-2,gpu-10,localhost,host1", "host4,host6,localhost,host5"),
        (Hosts, "http://gate.acme.com:3128", "http://host2.domain1.com:3128"),
        (Hosts, ".acme.com,127.0.0.1", ".domain1.com,127.0.0.1"),
        (Hosts, "head:29500", "host3:29500"),
        (File, "/home/ada/.nccl.conf", "/dir1/dir2/.nccl.conf"),
        (Label, "gpu-2_4711_0", "host4_4711_0"),
        (Label, "ada.gpu-20", "user1.gpu-20"),
        (Vocabulary, "head", "head"),
    ]);
}

#[test]
fn a_jobs_keys_programs_and_id_are_hidden_and_what_every_job_has_is_not() {
    become_these([
        (AddressKey, "/4711/default_pg/0//cpu//0/3071", "/key1/default_pg/0//cpu//0/3071"),
        (Key, "/4711/moonshot/3071", "/key1/key2/3071"),
        (Key, "/torch.rendezvous.4711", "/torch.rendezvous.key1"),
        (Key, "/default_pg/0//cuda//2:3071", "/default_pg/0//cuda//2:3071"),
        (Key, "/moonshot/4711", "/key2/key1"),
        (JobId, "4711", "job1"),
        (Program, "moonshot.py", "program1.py"),
        (Program, "moonshot.train", "program2"),
        (Program, "/opt/moonshot/pt_moonshot", "/dir1/dir2/program3"),
        (Program, "/opt/python3.12", "/dir1/python3.12"),
        (Program, "torch.distributed.run", "torch.distributed.run"),
    ]);
}

#[test]
fn frames_are_hidden_unless_they_are_everybodys() {
    let cases = [
        (true, "wait threading.py", "wait threading.py"),
        (true, "Tensor.backward torch/_tensor.py", "Tensor.backward torch/_tensor.py"),
        (true, "_run_code <frozen runpy>", "_run_code <frozen runpy>"),
        (true, "Moon.shoot moonshot/aim/model.py", "function1 dir1/dir2/program1.py"),
        (false, "audit queue.py", "function2 program2.py"),
        (false, "<module> queue.py", "<module> program2.py"),
    ];
    let mut frames = Vec::from(cases.map(|(installed, before, _)| {
        let (function, file) = before.split_once(' ').unwrap();
        crate::Frame { function: function.into(), file: file.into(), line: 1, installed }
    }));
    let mut aliases = Survey::default().aliases();
    frames.visit(&mut |field| aliases.replace(field));
    let after = frames.iter().map(|frame| format!("{} {}", frame.function, frame.file));
    assert_eq!(Vec::from_iter(after), cases.map(|(.., after)| after));
}

#[test]
fn addresses_are_found_however_they_are_written() {
    let unique = "fd15:1515:1515:1515:1515:1515:1515:1515";
    become_these([
        (Hosts, "10.9.8.7:80", "10.21.21.21:80"),
        (Text, "-d 10.9.8.0/24 --to 10.9.8.7:80", "-d 10.21.21.0/24 --to 10.21.21.21:80"),
        (Text, "[::ffff:10.9.8.7]:80 [::]:0 a::vector", "[::ffff:10.21.21.21]:80 [::]:0 a::vector"),
        (Hosts, "[fe80::77%2]:80", "[fe80::1515:1515:1515:1515%2]:80"),
        (Text, "to:fd12::3, fd12::3:29500", &format!("to:{unique}, {unique}:29500")),
        (Label, "enxa0cec8123456.7", "enx020000000001.7"),
        (Text, "ether saddr A0:CE:C8:12:34:56 drop", "ether saddr 02:00:00:00:00:01 drop"),
    ]);
}

#[test]
fn free_text_is_searched_for_everything() {
    become_these([
        (Text, "asked vault.acme.com in /srv/secret", "asked host1.domain1.com in /dir1/dir2"),
        (Text, "/srv/a b", "/dir1/dir3"),
        (Text, "--uid-owner 1337 skuid != \"ada\"", "--uid-owner 70001 skuid != \"user1\""),
    ]);
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_host_name_is_hidden(name in "secret[ -~é\u{202e}]{0,80}") {
        let [host, ..] = redacted([Hosts, Key, Text, File, Label].map(|kind| (kind, &*name)));
        proptest::prop_assert!(!host.contains("secret"));
    }
}

#[test]
fn what_follows_a_settings_value_is_hidden() {
    for (before, after) in [
        ("eth0 # ask ada about moonshot", "eth0 # ..."),
        ("eth0#moonshot\r", "eth0#...\r"),
        (" eth0 ; moonshot rack", " eth0 ; ..."),
        ("# moonshot", "# ..."),
        ("^docker0,lo \r", "^docker0,lo \r"),
    ] {
        for name in ["NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_IB_DISABLE"] {
            let mut facts: crate::ProcessFacts = serde_json::from_value(serde_json::json!({
                "process": 1, "pid": 2, "parent_pid": 1, "uid": 0, "name": "python", "started": 0, "netns": 1,
                "environment": {name: before}, "nccl_conf": {name: {"value": before, "file": "/etc/nccl.conf"}},
            }))
            .unwrap();
            let mut aliases = Survey::default().aliases();
            facts.visit(&mut |field| aliases.replace(field));
            assert_eq!([facts.variable(name).unwrap(), &facts.nccl_conf[name].value], [after; 2]);
        }
    }
}
