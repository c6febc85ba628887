use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Side::{Client, Server};
use super::*;
use crate::{NcclChannel, Rank, Rendezvous, StoreOp};

/// Hex digits; `z20` stands for 20 zero bytes and `'text` for a length and the text.
fn bytes(notation: &str) -> Vec<u8> {
    let word = |word: &str| match word.split_at(1) {
        ("z", count) => vec![0; count.parse().unwrap()],
        ("'", text) => [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat(),
        _ => (0..word.len() / 2)
            .map(|i| u8::from_str_radix(&word[2 * i..][..2], 16).unwrap())
            .collect(),
    };
    notation.split_whitespace().flat_map(word).collect()
}

/// Feeds each call in pieces of `piece` bytes, of which the kernel reports the first `reported`.
fn decode(calls: &[(Side, Vec<u8>)], piece: usize, reported: usize) -> Vec<Message> {
    let (mut conversation, mut offsets, mut messages) =
        (Conversation::default(), [0; 2], Vec::new());
    for (side, call) in calls {
        for part in call.chunks(piece) {
            let offset = &mut offsets[*side as usize];
            let bytes = &part[..part.len().min(reported)];
            messages.extend(
                conversation
                    .feed(*side, Chunk { offset: *offset, length: part.len() as u64, bytes }),
            );
            *offset += part.len() as u64;
        }
    }
    messages
}

/// The messages, which must not depend on how the client's bytes were split into calls.
fn opening(notation: &str) -> Vec<Message> {
    let calls = [(Client, bytes(notation))];
    let whole = decode(&calls, usize::MAX, usize::MAX);
    for piece in 1..16 {
        assert_eq!(decode(&calls, piece, usize::MAX), whole, "in pieces of {piece}");
    }
    whole
}

fn talk(calls: &[(Side, &str)]) -> Vec<Message> {
    let calls: Vec<_> = calls.iter().map(|(side, text)| (*side, bytes(text))).collect();
    decode(&calls, usize::MAX, 4096)
}

#[test]
fn check_ins_of_every_layout() {
    let addresses = "0200a4fd0a4d0002 z20 0200ceb90a4d0002 z20";
    let hello = "427b9f6277b174e6 01000000";
    let expected = Message::NcclCheckIn {
        rank: Rank(1),
        world_size: 2,
        reply: "10.77.0.2:42237".parse().unwrap(),
        ring: "10.77.0.2:52921".parse().unwrap(),
        several_roots: false,
        share: None,
    };
    for layout in [
        format!("40000000 01000000 02000000 {addresses}"),
        format!("{hello} 40000000 01000000 02000000 {addresses}"),
        format!("{hello} ac000000 01000000 02000000 z4 01000000 {addresses} z100"),
        format!("{hello} b0000000 01000000 02000000 z4 01000000 z4 {addresses} z100"),
    ] {
        assert_eq!(opening(&layout).last(), Some(&expected), "{layout}");
    }
}

#[test]
fn an_unknown_check_in_leaves_only_the_hello() {
    let messages = opening("427b9f6277b174e6 01000000 c8000000 01000000 02000000 z192");
    assert!(matches!(messages[..], [Message::NcclHello { channel: NcclChannel::Bootstrap, .. }]));
}

#[test]
fn the_transport_magic_names_no_communicator() {
    let hello = Message::NcclHello { channel: NcclChannel::Data, communicator: None };
    assert_eq!(opening("6c9d4bfcf2b94a56 03000000 00"), [hello]);
}

#[test]
fn a_v4_mapped_address_becomes_ipv4() {
    let mapped = bytes("0a00 7530 z4 z10 ffff 0a000001");
    assert_eq!(sockaddr(&mapped), "10.0.0.1:30000".parse().ok());
}

#[test]
fn gloo_is_known_by_its_first_header() {
    assert_eq!(opening("03 z7 30 z7 03 z7 z32"), [Message::GlooHello]);
    assert_eq!(opening("03 z7 31 z7 03 z7 z32"), []);
}

#[test]
fn a_gloo_address_is_decoded_and_other_values_are_dropped() {
    let blob = "ac z7 'node 88 z7 0200892f7f000101 z120 ffffffffffffffff z16";
    let messages = opening(&format!("00cef7853c 01 '/pg/0/1 {blob} 01 '/token 'hunter2"));
    let value = Rendezvous::Gloo {
        address: "127.0.1.1:35119".parse().unwrap(),
        hostname: Some("node".into()),
        world_size: Some(2),
    };
    assert_eq!(messages[2], Message::StoreValue { key: "/pg/0/1".into(), stored: true, value });
    assert_eq!(messages.len(), 4);
    assert!(!format!("{messages:?}").contains("hunter2"));
}

#[test]
fn the_dialect_without_a_greeting() {
    let add = Message::StoreRequest { op: StoreOp::Add, keys: vec!["init/".into()], key_count: 1 };
    assert_eq!(opening("03 'init/ 01 z7"), [add]);
}

#[test]
fn decoding_goes_on_after_a_value_longer_than_the_kernel_reports() {
    let messages =
        talk(&[(Client, "00cef7853c 01 '/big 0000010000000000 z65536"), (Client, "03 '/next")]);
    let get = Message::StoreRequest { op: StoreOp::Get, keys: vec!["/next".into()], key_count: 1 };
    assert_eq!(messages.last(), Some(&get));
}

#[test]
fn a_cancelled_wait_is_not_found_and_polls_are_not_repeated() {
    let check = [(Client, "05 01 z7 '/b"), (Server, "01")];
    let start = [(Client, "00cef7853c 06 01 z7 '/a"), (Client, "0c"), (Server, "01")];
    let calls = [&start[..], &check, &check, &[check[0], (Server, "00")]].concat();
    let replies: Vec<_> = talk(&calls)
        .into_iter()
        .filter_map(|message| match message {
            Message::StoreReply { op, found, .. } => Some((op, found)),
            _ => None,
        })
        .collect();
    use StoreOp::{CancelWait, Check, Wait};
    assert_eq!(replies, [(Wait, false), (CancelWait, false), (Check, false), (Check, true)]);
}

#[test]
fn an_http_answer_to_a_ping_is_no_store_reply() {
    let messages = talk(&[(Client, "00cef7853c 0d39300000"), (Server, "48545450")]);
    assert_eq!(messages.last(), Some(&Message::Foreign { protocol: "http".into() }));
}

/// Decoding from the message's start at each call would take minutes. The bound is on this thread's
/// own processor time, which a busy machine does not change.
#[test]
fn a_message_of_very_many_calls_is_read_once() {
    const KEYS: usize = 60_000;
    let keys = [(KEYS as u64).to_le_bytes().into(), bytes("'/k").repeat(KEYS)].concat();
    for start in ["00cef7853c 0a", "09"] {
        let request = [bytes(start), keys.clone()].concat();

        let seconds = || nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap().tv_sec();
        let started = seconds();
        let messages = decode(&[(Client, request), (Server, vec![0; 8 * KEYS])], 8, usize::MAX);

        assert!(seconds() - started < 30);
        let [.., Message::StoreRequest { key_count, .. }, Message::StoreReply { op, .. }] =
            messages[..]
        else {
            panic!("{messages:?}")
        };
        assert_eq!((key_count, op), (KEYS as u32, StoreOp::MultiGet));
    }
}

#[test]
fn a_stream_of_holes_holds_only_its_first_runs() {
    let mut stream = Stream::default();
    for call in 0..10_000 {
        stream.push(Chunk { offset: 2 * call, length: 2, bytes: b"x" });
    }
    let mut cursor = stream.cursor();
    assert_eq!(cursor.skip(2 * 9_999), Ok(&b"x"[..]));
    assert_eq!(cursor.skip(2), Ok(&[][..]));
}

const SECRET: &str = "hunter2";

/// A well-formed store request and its reply. Each value holds [`SECRET`].
fn exchange() -> impl Strategy<Value = [(Side, Vec<u8>); 2]> {
    let keys = prop::collection::vec("/[a-z0-9/]{1,20}", 1..6);
    (0..9, keys, 0..300usize).prop_map(|(op, keys, padding)| {
        let value = format!("'{SECRET}{} ", "x".repeat(padding));
        let each = |after: &str| {
            let listed: String = keys.iter().map(|key| format!("'{key} {after} ")).collect();
            format!("{:02x} z7 {listed}", keys.len())
        };
        let key = &keys[0];
        let (request, reply) = match op {
            0 => (format!("01 '{key} {value}"), String::new()),
            1 => (format!("02 '{key} {value} {value}"), value),
            2 => (format!("03 '{key}"), value),
            3 => (format!("04 '{key} 01 z7"), "02 z7".into()),
            4 => (format!("05 {}", each("")), "01".into()),
            5 => (format!("06 {}", each("")), "00".into()),
            6 => (format!("0a {}", each("")), value.repeat(keys.len())),
            7 => (format!("0b {}", each(&value)), String::new()),
            _ => ("0d 39300000".into(), "39300000".into()),
        };
        [(Client, bytes(&request)), (Server, bytes(&reply))]
    })
}

fn listener() -> impl Strategy<Value = SocketAddr> {
    (any::<IpAddr>(), 1..=u16::MAX).prop_map(|(ip, port)| SocketAddr::new(ip.to_canonical(), port))
}

/// A DNS packet with one question, of type `kind`.
fn dns_packet(id: u16, flags: u16, name: &str, kind: u16) -> Vec<u8> {
    let header = [id, flags, 1, 1, 0, 0].map(u16::to_be_bytes).concat();
    let labels =
        name.split('.').flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat());
    [header, labels.collect(), vec![0], kind.to_be_bytes().into()].concat()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn store_traffic_reads_alike_in_any_pieces_and_leaks_no_value(
        exchanges in prop::collection::vec(exchange(), 1..8),
        piece in 1..64usize,
        reported in 1..64usize,
    ) {
        let calls = [vec![(Client, bytes("00cef7853c"))], exchanges.concat()].concat();
        let whole = decode(&calls, usize::MAX, usize::MAX);
        prop_assert!(whole.len() > 1);
        prop_assert_eq!(&decode(&calls, piece, usize::MAX), &whole);
        let said = format!("{whole:?} {:?}", decode(&calls, usize::MAX, reported));
        prop_assert!(!said.contains(SECRET), "{}", said);
    }

    #[test]
    fn a_check_in_of_any_release_reads_back_in_any_pieces(
        version in 20400..23300u32,
        (rank, world_size) in (1..100_000u32).prop_flat_map(|size| (0..size, Just(size))),
        (reply, ring) in (listener(), listener()),
        piece in 1..200usize,
    ) {
        let dialect = nccl::Dialect::new(version, 0x427b_9f62_77b1_74e6);
        let sent = dialect.opening(&dialect.check_in(rank, world_size, reply, ring)).concat();
        let check_in = Message::NcclCheckIn { rank: Rank(rank), world_size, reply, ring, several_roots: false, share: None };
        prop_assert_eq!(decode(&[(Client, sent)], piece, usize::MAX).pop(), Some(check_in));
    }

    #[test]
    fn no_order_of_offsets_causes_a_panic_or_invents_a_key(
        exchanges in prop::collection::vec(exchange(), 1..8),
        places in prop::collection::vec(
            (prop_oneof![0..400u64, u64::MAX - 400..], prop_oneof![Just(None), any::<Option<u64>>()]),
            16,
        ),
    ) {
        let mut conversation = Conversation::default();
        conversation.feed(Client, Chunk { offset: 0, length: 5, bytes: &bytes("00cef7853c") });
        for ((side, bytes), (offset, length)) in exchanges.concat().into_iter().zip(places) {
            let chunk = Chunk { offset, length: length.unwrap_or(bytes.len() as u64), bytes: &bytes };
            for message in conversation.feed(side, chunk) {
                if let Message::StoreRequest { keys, .. } = message {
                    prop_assert!(keys.iter().all(|key| key.starts_with('/')), "{:?}", keys);
                }
            }
        }
    }

    #[test]
    fn a_dns_question_reads_back_whole_or_not_at_all(
        id: u16,
        flags: u16,
        name in "[a-zA-Z0-9-]{1,63}(\\.[a-zA-Z0-9-]{1,20}){0,4}",
        records: Vec<u8>,
    ) {
        let question = dns_packet(id, flags, &name, 1);
        let packet = dns::packet(&[&question[..], &records].concat()).unwrap();
        prop_assert_eq!((packet.id, packet.name), (id, name.to_ascii_lowercase()));
        prop_assert_eq!(packet.resolution.is_some(), flags >= 0x8000);
        prop_assert!((0..question.len()).all(|cut| dns::packet(&question[..cut]).is_none()));
    }

    #[test]
    fn a_reverse_look_up_names_its_address(ip: IpAddr) {
        let name = match ip {
            IpAddr::V4(ip) => format!("{}.in-addr.arpa", std::net::Ipv4Addr::from(ip.to_bits().swap_bytes())),
            IpAddr::V6(ip) => {
                let digits = format!("{:032x}", ip.to_bits());
                digits.chars().rev().flat_map(|digit| [digit, '.']).collect::<String>() + "ip6.arpa"
            }
        };
        let packet = dns::packet(&dns_packet(1, 0, &name, 12)).unwrap();
        prop_assert_eq!(packet.name, ip.to_canonical().to_string());
    }

    #[test]
    fn a_damaged_dns_packet_says_nothing_of_its_records(place: prop::sample::Index, byte: u8) {
        let mut packet = dns_packet(7, 0x8180, "node0.cluster", 16);
        *place.get_mut(&mut packet) = byte;
        // A pointer to the question, and a text record beyond the reach of any one label.
        packet.extend(bytes(&format!("0001 c00c 0010 z64 '{SECRET}")));
        prop_assert!(dns::packet(&packet).is_none_or(|packet| !packet.name.contains(SECRET)));
    }

    #[test]
    fn a_proxy_request_cut_anywhere_keeps_no_password(user in "[a-z]{1,8}", reported in 1..80usize) {
        let line = format!("GET http://{user}:{SECRET}@node0:8080/{SECRET} HTTP/1.1\r\n");
        for message in decode(&[(Client, line.into())], usize::MAX, reported) {
            let foreign = Message::Foreign { protocol: "http".into() };
            let request = Message::ProxyRequest { host: "node0".into(), port: 8080 };
            prop_assert!(message == foreign || message == request, "{:?}", message);
        }
    }

    #[test]
    fn no_bytes_cause_a_panic_or_a_message_that_cannot_be_stored(
        start in prop::sample::select(vec!["", "00cef7853c", "427b9f6277b174e6 01000000", "03"]),
        calls in prop::collection::vec(
            (any::<bool>(), prop::collection::vec(prop_oneof![3 => Just(0), 2 => 0..20u8, 1 => any::<u8>()], 1..80)),
            0..24,
        ),
        reported in 1..100usize,
    ) {
        let rest = calls.into_iter().map(|(client, call)| (if client { Client } else { Server }, call));
        let calls: Vec<_> = [(Client, bytes(start))].into_iter().chain(rest).collect();
        for message in decode(&calls, usize::MAX, reported) {
            let stored = serde_json::to_string(&message).unwrap();
            prop_assert_eq!(serde_json::from_str::<Message>(&stored).unwrap(), message);
        }
    }
}

fn requests(messages: &[Message]) -> Vec<(StoreOp, &str)> {
    let request = |message| match message {
        &Message::StoreRequest { op, ref keys, .. } => Some((op, keys[0].as_str())),
        _ => None,
    };
    messages.iter().filter_map(request).collect()
}

#[test]
fn opcode_8_deletes_up_to_pytorch_2_0_and_appends_in_2_1() {
    let start = [(Client, "03 'init/ 01 z7"), (Server, "01 z7"), (Client, "08 '/a")];
    for (rest, op) in [((Server, "01 z7"), StoreOp::Delete), ((Client, "'value"), StoreOp::Append)]
    {
        let messages = talk(&[&start[..], &[rest, (Client, "02 '/b")]].concat());
        assert_eq!(requests(&messages)[1..], [(op, "/a"), (StoreOp::Get, "/b")]);
    }
}

#[test]
fn paddles_store_counts_its_clients_and_answers_a_wait() {
    let messages = talk(&[
        (Client, "00000000"),
        (Client, "'/init/ 01 z7"),
        (Server, "02 z7"),
        (Client, "04000000 '/0/1"),
        (Server, "01000000"),
    ]);
    assert_eq!(requests(&messages), [(StoreOp::Add, "init/"), (StoreOp::Wait, "/0/1")]);
    assert!(messages.contains(&Message::StoreArrivals { count: 2 }));
    assert!(matches!(messages.last(), Some(Message::StoreReply { found: true, .. })));
}

fn grpc(calls: &[&[u8]]) -> Vec<Message> {
    let opening =
        [(Server, bytes("000018 04 z5")), (Client, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into())];
    let calls = opening.into_iter().chain(calls.iter().map(|call| (Client, call.to_vec())));
    decode(&Vec::from_iter(calls), usize::MAX, 4096).split_off(2)
}

#[test]
fn jax_registers_and_then_publishes_a_packed_address() {
    let register = |task: &str| {
        let request = bytes(&format!("19 a4b85e4800bcfe52 {task}"));
        let header = [bytes("000010 00 01 00000001 z4"), vec![request.len() as u8]].concat();
        [b"/xla.coordination.CoordinationService/RegisterTask".into(), header, request].concat()
    };
    let named = "2a0e 0a0a 6a61785f776f726b6572 1003";
    for (task, id) in [("", 0), ("28 01", 1), ("28 ac02", 300), (named, 3)] {
        assert_eq!(
            grpc(&[&register(task)]),
            [Message::JaxRegister, Message::JaxProcess { id: Rank(id) }]
        );
    }
    let value = bytes("'node1 88 z7 0200a4fd0a4d0002 z128 z16");
    let entry = [b"\x0a\x11cpu:gloo/0,2048/1\x12\xad\x01", &value[..]].concat();
    let mut packed = Vec::new();
    let mut packer = flate2::read::GzEncoder::new(&entry[..], flate2::Compression::default());
    std::io::Read::read_to_end(&mut packer, &mut packed).unwrap();
    let messages =
        grpc(&[&register(""), b"/xla.coordination.CoordinationService/InsertKeyValue", &packed]);
    assert_eq!(messages[2], Message::JaxJoined);
    assert_eq!(messages[3].addresses(), ["10.77.0.2:42237".parse().unwrap()]);
}

#[test]
fn another_grpc_service_is_let_go() {
    let late = b"/xla.coordination.CoordinationService/RegisterTask";
    assert_eq!(grpc(&[&[b'a'; 500], &[b'a'; 20], late]), []);
}
