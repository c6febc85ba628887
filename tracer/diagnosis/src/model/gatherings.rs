//! Each Gloo group or NCCL communicator as it forms: who has announced which rank.

use std::collections::{BTreeMap, BTreeSet};

use super::{Advert, JobRef, Library, Model, Moment, Socket};
use ranksnoop_capture::{Message, Rank};

/// Anything larger is a garbled message, not a job.
const LARGEST_WORLD: u32 = 1 << 20;

pub struct Gathering<'a> {
    pub job: JobRef,
    pub library: Library,
    /// One for each process, in order of arrival. Those of earlier attempts are left out.
    pub arrivals: Vec<&'a Advert>,
    /// The store's or root's end of one arrival, if it is captured. That host sees every rank.
    pub meeting_point: Option<&'a Socket>,
}

impl Gathering<'_> {
    /// The world size, and the ranks that have not announced themselves. `None` where the
    /// captures cannot tell, or the group is not the whole job.
    pub fn absent(&self, model: &Model) -> Option<(u32, BTreeSet<Rank>)> {
        let (server, world_size) = (self.meeting_point?, self.arrivals.last()?.world_size?);
        let shared_out = server.messages.iter().any(|(.., message)| {
            matches!(message, Message::NcclCheckIn { several_roots: true, .. })
        });
        // A smaller group numbers its ranks differently from the job.
        if model[server.host].has_gap_since(self.arrivals.first()?.at)
            || world_size > LARGEST_WORLD
            || model.succeeded(self.job)
            || shared_out
            || model.world_size(self.job) > Some(world_size)
        {
            return None;
        }
        let mut absent: BTreeSet<_> = (0..world_size).map(Rank).collect();
        for advert in &self.arrivals {
            absent.remove(&advert.rank?);
        }
        // Whoever hosts the store announces itself only once all the others are there.
        if self.library == Library::Gloo {
            let owner = &model[server.owner?];
            let by_launcher =
                owner.facts.launcher_rank().filter(|_| !owner.is_torchrun()).map(|(rank, _)| rank);
            let hosting = owner.member.as_ref().map(|member| member.rank).or(by_launcher);
            // With no variable to tell, it is rank 0, unless it has children as torchrun's agent does.
            let childless = || {
                model[self.job]
                    .processes
                    .iter()
                    .all(|process| model[*process].parent != server.owner)
            };
            absent.retain({
                let hosting = hosting.or_else(|| childless().then_some(Rank(0)));
                move |rank| Some(*rank) != hosting
            });
        }
        (!absent.is_empty()).then_some((world_size, absent))
    }
}

impl Model {
    /// The groups that no captured rank has finished joining.
    pub fn unfinished_gatherings(&self) -> Vec<Gathering<'_>> {
        let mut groups: BTreeMap<_, Vec<&Advert>> = BTreeMap::new();
        for advert in self.adverts.iter().filter(|advert| advert.rank.is_some()) {
            // Two jobs under one command have the same keys, in different stores.
            let port = self
                .server_end(advert)
                .map_or_else(|| self[advert.seen_on].target(), |server| Some(server.local));
            groups
                .entry((
                    advert.job,
                    advert.library,
                    &advert.group,
                    // Roots on two hosts may have one port, and a store has several addresses.
                    port.map(|address| {
                        (address.port(), (advert.library == Library::Nccl).then_some(address.ip()))
                    }),
                ))
                .or_default()
                .push(advert);
        }
        let gather = |((job, library, ..), mut arrivals): ((JobRef, Library, _, _), Vec<_>)| {
            arrivals.sort_by_key(|advert: &&Advert| (advert.at, advert.seen_on));
            // An NCCL check-in holds two addresses.
            arrivals.dedup_by_key(|advert| (advert.seen_on, advert.rank));
            let latest = arrivals.last()?.at;
            arrivals.retain(|advert| self.departure(advert).is_none_or(|left| left >= latest));
            let joined = |advert: &&Advert| {
                let member = advert.publisher.and_then(|process| self[process].member.as_ref());
                let own = member
                    .iter()
                    .flat_map(|member| &member.joinings)
                    .filter(|joining| joining.published == advert.at);
                own.map(|joining| joining.connected.is_some()).reduce(|a, b| a && b) == Some(true)
            };
            let meeting_point = arrivals.iter().find_map(|advert| self.server_end(advert));
            (!arrivals.iter().any(joined)).then_some(Gathering {
                job,
                library,
                arrivals,
                meeting_point,
            })
        };
        groups.into_iter().filter_map(gather).collect()
    }

    fn server_end(&self, advert: &Advert) -> Option<&Socket> {
        let seen_on = &self[advert.seen_on];
        let server = if seen_on.dialled.is_some() { &self[seen_on.counterpart?] } else { seen_on };
        self.job_of_socket(server).map(|_| server)
    }

    /// When the announcement stopped standing: its process or its meeting point went away.
    fn departure(&self, advert: &Advert) -> Option<Moment> {
        let server = self.server_end(advert);
        let meeting_ended = server.and_then(|server| self[server.owner?].exit).map(|(at, _)| at);
        let left = match (advert.publisher, advert.library) {
            (Some(process), _) => self[process].exit.map(|(at, _)| at),
            (None, Library::Gloo) => server.and_then(Socket::end_of_input),
            (None, Library::Nccl) => server
                .and_then(|server| self[server.listener?].closed)
                .map(|closed| closed.max(advert.at)),
        };
        left.into_iter().chain(meeting_ended).min()
    }
}
