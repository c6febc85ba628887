//! The files of deploy/ and the .deb, under real systemd, podman and Kubernetes.
//!
//! Runtimes make cgroups and the kubelet sets sysctls, so all of them run in a guest.

mod cluster;
mod evidence;
mod image;
mod kubernetes;
mod node;
mod podman;
mod systemd;

use crate::support::in_tests;

/// A real rank loads its framework before it opens a socket, and `watch` finds it meanwhile.
const LOADING: &str = "sleep 5";

fn shipped(path: &str) -> String {
    in_tests(&format!("../deploy/{path}"))
}
