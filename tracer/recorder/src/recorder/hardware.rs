//! What lies below the library: the traffic of RDMA ports, and the errors of GPUs.

use super::Recorder;
use crate::now;
use crate::xid::{Log, Xid};
use ranksnoop_capture::{Body, Event};

impl Recorder {
    pub(super) fn note_hardware(&mut self) {
        let mut traffic = Vec::new();
        for (&netns, watched) in &mut self.watched {
            for (tenant, outlook) in &mut watched.outlooks {
                if outlook.files.latest.as_ref().is_some_and(|files| files.has_rdma)
                    && let Some(bytes) = outlook.rdma.news(&outlook.viewpoint)
                {
                    traffic.push((*tenant, Body::Rdma { netns, bytes }));
                }
            }
        }
        traffic.into_iter().for_each(|(tenant, body)| self.tell(tenant, body));
        for Xid { device, code, pid } in self.kernel_log.iter_mut().flat_map(Log::news) {
            let process = pid.and_then(|pid| self.processes.known(pid));
            let process = process.filter(|process| self.scope.in_job(Some(*process)));
            process.into_iter().for_each(|named| self.scope.release_process(named, &mut self.out));
            self.out.push(Event { t: now(), body: Body::Xid { device, code, process } });
        }
    }
}
