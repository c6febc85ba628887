//! Any bytes, in any pieces and with any holes, decode to messages that a capture can hold.

use ranksnoop_capture::wire::{self, Chunk, Conversation, Side};
use ranksnoop_capture::{Message, NameService};

/// Divides the input into calls. The byte after it says who made the call and what was missed.
const NEXT_CALL: u8 = 0xfe;
const HOLES: [u64; 8] = [0, 0, 0, 1, 8, 4096, 1 << 32, u64::MAX];

pub fn check(input: &[u8]) {
    if let Some(address) = wire::sockaddr(input) {
        assert_eq!(wire::sockaddr(&wire::sockaddr_bytes(address)), Some(address));
    }
    if let Some(packet) = wire::dns::packet(input) {
        // A byte that is not UTF-8 becomes three.
        assert!(packet.name.len() <= 3 * input.len(), "{packet:?}");
    }
    for service in [NameService::Nscd, NameService::Resolved, NameService::Sssd] {
        wire::name_services::reply(service, input);
        if let Some(request) = wire::name_services::request(service, input) {
            // An address is longer as text.
            assert!(request.name.len() <= 3 * input.len(), "{request:?}");
        }
    }
    let (mut conversation, mut offsets) = (Conversation::default(), [0u64; 2]);
    for call in input.split(|byte| *byte == NEXT_CALL) {
        let Some((&shape, bytes)) = call.split_first() else { continue };
        let side = if shape & 1 == 0 { Side::Client } else { Side::Server };
        let [before, after] = [1, 4].map(|shift| HOLES[usize::from(shape >> shift & 7)]);
        let end = &mut offsets[side as usize];
        // The top bit makes it a call that is reported twice.
        let offset = if shape < 0x80 { end.saturating_add(before) } else { *end / 2 };
        let length = after.saturating_add(bytes.len() as u64);
        *end = offset.saturating_add(length).max(*end);
        let was_done = conversation.is_done();
        let messages = conversation.feed(side, Chunk { offset, length, bytes });
        assert!(!was_done || conversation.is_done(), "a finished conversation began again");
        messages.iter().for_each(can_be_stored);
    }
}

fn can_be_stored(message: &Message) {
    let line = serde_json::to_string(message).expect("a message that can be written");
    assert!(line.len() < 32 << 10, "{line}");
    assert_eq!(serde_json::from_str::<Message>(&line).ok().as_ref(), Some(message), "{line}");
}
