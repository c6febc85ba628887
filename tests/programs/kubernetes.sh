#!/bin/sh
# A one-node Kubernetes: kubernetes.sh PROGRAMS DEBS DIR. It is to be the first process of new user,
# mount, pid and network namespaces, whose root is nobody outside, and so can change no cgroup and
# no setting of the machine. Its only image is `lab`, which needs /usr from the node.
set -e
PATH=$1/bin:$2/usr/bin:$2/usr/sbin:$PATH
cni=$2/usr/lib/cni
cd "$3"
for folder in /run /var/lib /var/log; do mount -t tmpfs none $folder; done
ip link set lo up
address=10.9.0.1
ip address add $address/32 dev lo
hostname node

mkdir -p image/bin image/etc image/tmp net
cp /bin/busybox image/bin/sleep
ln -s usr/lib usr/lib64 image/
cat >image.py <<'PYTHON'
import hashlib, io, json, tarfile
layer = io.BytesIO()
with tarfile.open(fileobj=layer, mode="w") as tar:
    tar.add("image", ".")
config = {
    "architecture": "amd64", "os": "linux",
    "config": {"Cmd": ["/bin/sleep", "1d"], "Env": ["PATH=/usr/bin"]},
    "rootfs": {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer.getvalue()).hexdigest()]},
}
manifest = [{"Config": "config", "RepoTags": ["localhost/lab:1"], "Layers": ["layer"]}]
files = {"config": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
with tarfile.open("image.tar", "w") as tar:
    for name, content in {**files, "layer": layer.getvalue()}.items():
        entry = tarfile.TarInfo(name)
        entry.size = len(content)
        tar.addfile(entry, io.BytesIO(content))
PYTHON
python3 image.py

cat >net/lab.conf <<JSON
{"cniVersion": "0.4.0", "name": "lab", "type": "bridge", "bridge": "pods", "isGateway": true,
 "ipam": {"type": "host-local", "subnet": "10.9.1.0/24"}}
JSON
cat >containerd.toml <<TOML
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/run/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/lab:1"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
containerd.snapshotter = "native"
cni = { bin_dir = "$cni", conf_dir = "$PWD/net" }
TOML
cat >kubelet.yaml <<YAML
---
{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration,
 featureGates: {KubeletInUserNamespace: true}, cgroupsPerQOS: false, enforceNodeAllocatable: [],
 failSwapOn: false, failCgroupV1: false, makeIPTablesUtilChains: false, localStorageCapacityIsolation: false,
 evictionHard: {memory.available: 1Mi}, imageGCHighThresholdPercent: 100, volumePluginDir: /run/plugins,
 authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}, authorization: {mode: AlwaysAllow},
 containerRuntimeEndpoint: "unix:///run/containerd/containerd.sock"}
YAML

containerd --config containerd.toml &
. ./control_plane.sh
until ctr --namespace k8s.io images import --snapshotter native image.tar; do sleep 0.5; done
exec kubelet --config kubelet.yaml --kubeconfig config --node-ip $address
