//! What lies below the library: the traffic of RDMA ports, and the errors of GPUs.

use super::Recorder;
use crate::now;
use crate::watched::Watched;
use crate::xid::{Log, Xid};
use ranksnoop_capture::{Body, Event};

impl Recorder {
    pub(super) fn note_hardware(&mut self) {
        let traffic = self.watched.values_mut().filter_map(Watched::rdma);
        self.out.extend(traffic.map(|body| Event { t: now(), body }));
        for Xid { device, code, pid } in self.kernel_log.iter_mut().flat_map(Log::news) {
            let process = pid.and_then(|pid| self.processes.known(pid));
            let process = process.filter(|process| self.scope.in_job(Some(*process)));
            process.into_iter().for_each(|named| self.scope.release_process(named, &mut self.out));
            self.out.push(Event { t: now(), body: Body::Xid { device, code, process } });
        }
    }
}
