//! A recorder, for a command that talks to it directly and shares it with nobody.

use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, bail};

use crate::terminal;
use ranksnoop_capture::Header;
use ranksnoop_recorder::link;
use ranksnoop_recorder::protocol::{Reply, Request, Setup};

/// Replies not yet dealt with. Beyond this the recorder waits, and the kernel counts what it loses.
const MOST_WAITING: usize = 8192;
const MOMENT: Duration = Duration::from_millis(50);

pub struct Remote {
    stream: UnixStream,
    replies: Receiver<Option<Reply>>,
}

impl Remote {
    pub fn new(stream: UnixStream) -> Result<Self> {
        let (deliver, replies) = mpsc::sync_channel(MOST_WAITING);
        link::listen(&stream, move |reply| drop(deliver.send(reply)))?;
        Ok(Self { stream, replies })
    }

    /// Gives the header for a capture, and the host's name.
    pub fn start(&self, setup: Setup) -> Result<(Header, String)> {
        match self.ask(Request::Start(setup), |_| ())? {
            Reply::Ready { header, host } => Ok((header, host)),
            _ => bail!("the recorder is of another release. Run `ranksnoop -v doctor`"),
        }
    }

    /// The answer, with a refusal as an error. `meanwhile` gets the events and lines before it.
    pub fn ask(&self, request: Request, mut meanwhile: impl FnMut(Reply)) -> Result<Reply> {
        // A failure to send shows as the end of the replies.
        let _ = link::send(&self.stream, &[request]);
        loop {
            match self.next()? {
                Some(reply @ (Reply::Event(_) | Reply::Line(_) | Reply::Job(_))) => {
                    meanwhile(reply)
                }
                Some(Reply::Refused(reason) | Reply::Launched(Err(reason))) => bail!(reason),
                Some(Reply::Attached(Err(reason))) => {
                    bail!(crate::failure::Usage(anyhow::anyhow!(reason)))
                }
                Some(answer) => return Ok(answer),
                None => {}
            }
        }
    }

    /// `None` if nothing comes for a moment. Warnings and debug lines are printed here.
    pub fn next(&self) -> Result<Option<Reply>> {
        match self.replies.recv_timeout(MOMENT) {
            Ok(Some(Reply::Log(line))) => terminal::to_stderr(&terminal::debug(&line)),
            Ok(Some(Reply::Warning(text))) => terminal::warn(&text),
            Ok(Some(reply)) => return Ok(Some(reply)),
            Err(RecvTimeoutError::Timeout) => {}
            _ => bail!("the recorder has ended"),
        }
        Ok(None)
    }
}
