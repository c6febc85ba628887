//! A decoded message in a few words.

use ranksnoop_capture::{Message, Rendezvous, StoreOp};

/// `None` for one that says nothing beyond its neighbours.
pub fn describe(message: &Message) -> Option<String> {
    Some(match message {
        Message::NcclHello { channel, .. } => {
            format!("NCCL hello ({})", channel.protocol().trim_start_matches("nccl-"))
        }
        Message::NcclCheckIn { rank, world_size, .. } => {
            format!("NCCL check-in rank {rank}/{world_size}")
        }
        Message::NcclAddress { address } => format!("NCCL address {address}"),
        Message::GlooHello => "Gloo hello".into(),
        Message::JaxRegister => "JAX registration".into(),
        Message::JaxProcess { id } => format!("JAX process {id}"),
        Message::JaxJoined => "JAX joined".into(),
        Message::StoreRequest { op, keys, key_count } => {
            let more = (*key_count as usize)
                .checked_sub(keys.len())
                .filter(|more| *more > 0)
                .map(|more| format!("and {more} more"));
            ["store".into(), name(*op)]
                .into_iter()
                .chain(keys.iter().cloned())
                .chain(more)
                .collect::<Vec<_>>()
                .join(" ")
        }
        Message::StoreReply { op, found, .. } => {
            format!("store reply to {}{}", name(*op), if *found { "" } else { ": not there" })
        }
        Message::StoreValue { value: Rendezvous::Gloo { address, .. }, .. } => {
            format!("Gloo address {address}")
        }
        Message::StoreValue { value: Rendezvous::NcclRoot { address }, .. } => {
            format!("NCCL root {address}")
        }
        Message::StoreValue { value: Rendezvous::Name { text }, .. } => format!("value {text}"),
        Message::StoreArrivals { count } => format!("{count} arrived"),
        Message::ProxyRequest { host, port } => format!("proxy request for {host}:{port}"),
        Message::ProxyStatus { status } => format!("status {status}"),
        Message::Foreign { protocol } => protocol.to_uppercase(),
        Message::StoreClient { .. } | Message::StoreValue { .. } | Message::Unknown => return None,
    })
}

/// As PyTorch's source spells it.
fn name(op: StoreOp) -> String {
    let word = serde_json::to_value(op).unwrap_or_default();
    word.as_str().unwrap_or_default().replace('-', "_").to_uppercase()
}
