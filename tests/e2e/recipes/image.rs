//! Builds the shipped Containerfile with buildah, on a lab host that has no network.

use super::shipped;
use crate::support::{Lab, provided};

pub const IMAGE: &str = "localhost/ranksnoop:1";

/// Leaves it in the lab's folder as ranksnoop.tar, and the image of a pod's sandbox as pause.tar.
pub fn build(lab: &Lab) {
    let (deb, base) = (provided("RANKSNOOP_TEST_DEB"), provided("RANKSNOOP_TEST_BASE_IMAGE"));
    // With this isolation it makes no cgroup, and its state ends with the host's mounts.
    lab.sh(0, &format!(
        "cd {}; mkdir context; cp {} context
         for folder in /run /var/lib /var/cache; do mount -t tmpfs none $folder; done
         export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot

         base=$(buildah from scratch); buildah add --quiet $base {}
         buildah config --env PATH=/usr/sbin:/usr/bin $base; buildah commit --quiet --rm $base localhost/base
         buildah build --ulimit nofile=1024:1024 --ulimit nproc=1024:1024 --pull-never \
             --build-arg BASE=localhost/base --tag {IMAGE} --file {} context >&2
         buildah push --quiet {IMAGE} docker-archive:ranksnoop.tar:{IMAGE}

         pause=$(buildah from scratch); buildah copy --quiet $pause /bin/busybox /sleep
         buildah config --cmd '/sleep 1d' $pause
         buildah commit --quiet --rm $pause docker-archive:pause.tar:localhost/pause:1
         umount /var/lib",
        lab.path(""),
        deb[0].display(),
        base[0].display(),
        shipped("container/Containerfile"),
    ));
}
