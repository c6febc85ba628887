//! One request to the kernel over netlink, and its answers.

use std::io;

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable,
};
use netlink_sys::Socket;

/// With `dump`, it asks for all that match and not for one.
pub fn ask<T: NetlinkSerializable + NetlinkDeserializable>(
    socket: &Socket,
    request: T,
    dump: bool,
    mut take: impl FnMut(T),
) -> io::Result<()> {
    let mut message =
        NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(request));
    message.header.flags = NLM_F_REQUEST | if dump { NLM_F_DUMP } else { 0 };
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    socket.send(&bytes, 0)?;

    let mut bytes = Vec::with_capacity(64 << 10);
    loop {
        bytes.clear();
        socket.recv(&mut bytes, 0)?;
        let mut rest = &bytes[..];
        while let Some(length @ 1..) = rest.first_chunk().map(|length| u32::from_ne_bytes(*length))
        {
            match NetlinkMessage::deserialize(rest).map(|message| message.payload) {
                Ok(NetlinkPayload::InnerMessage(answer)) => take(answer),
                Ok(NetlinkPayload::Error(error)) => return Err(error.to_io()),
                Ok(_) => return Ok(()),
                // A newer kernel's description of one item must not hide the others.
                Err(error) => log::debug!("netlink: {error}"),
            }
            rest = rest.get(length.next_multiple_of(4) as usize..).unwrap_or_default();
        }
        if !dump {
            return Ok(());
        }
    }
}
