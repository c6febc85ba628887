# To be sourced: starts etcd and Kubernetes's API server at $address, and writes ./config for their
# clients. It needs a network namespace and a /run of its own.
cat >config <<YAML
---
{apiVersion: v1, kind: Config, current-context: lab, users: [{name: lab, user: {token: lab}}],
 clusters: [{name: lab, cluster: {server: "https://$address:6443", insecure-skip-tls-verify: true}}],
 contexts: [{name: lab, context: {cluster: lab, user: lab}}]}
YAML
echo lab,lab,1,system:masters >tokens
openssl genrsa -out key 2048

etcd --data-dir /run/etcd --log-level error &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$address" --cert-dir /run/api \
    --token-auth-file tokens --service-cluster-ip-range 10.9.2.0/24 --service-account-issuer lab \
    --service-account-key-file key --service-account-signing-key-file key --allow-privileged \
    --disable-admission-plugins ServiceAccount --kubelet-preferred-address-types InternalIP &
