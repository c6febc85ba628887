#!/bin/sh
# Makes a guest of tests/e2e/recipes a Kubernetes node, with the runtime's and the kubelet's usual
# confinement of pods. /lab has the kubelet, the cluster's config and the image.
set -e
rm -rf /etc/cni/net.d
mkdir -p /etc/cni/net.d
cat >/etc/cni/net.d/lab.conf <<JSON
{"cniVersion": "0.4.0", "name": "lab", "type": "bridge", "bridge": "pods", "isGateway": true,
 "ipam": {"type": "host-local", "subnet": "10.9.1.0/24"}}
JSON
cat >/etc/containerd/config.toml <<TOML
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
cni = { bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/net.d" }
TOML
cat >/etc/kubelet.yaml <<YAML
---
{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, cgroupDriver: cgroupfs,
 makeIPTablesUtilChains: false, localStorageCapacityIsolation: false, runtimeRequestTimeout: 10m,
 evictionHard: {memory.available: 1Mi}, imageGCHighThresholdPercent: 100,
 authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}, authorization: {mode: AlwaysAllow},
 containerRuntimeEndpoint: "unix:///run/containerd/containerd.sock"}
YAML

systemctl unmask --runtime containerd
systemctl start containerd
ctr --namespace k8s.io images import /lab/ranksnoop.tar
ctr --namespace k8s.io images import /lab/pause.tar
systemd-run --unit kubelet /lab/kubelet --config /etc/kubelet.yaml --kubeconfig /lab/config
