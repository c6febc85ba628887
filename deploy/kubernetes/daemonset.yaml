# `ranksnoop watch` on every node. Put in your image, built from deploy/container/Containerfile, and:
#
#     kubectl apply -f daemonset.yaml
#     kubectl logs -n ranksnoop -l app.kubernetes.io/name=ranksnoop --prefix --tail=-1
#
# It needs Kubernetes 1.30 or later. The pod is not `privileged`, but CAP_SYS_ADMIN and the node's
# processes still amount to root on the node, so let only administrators into this namespace.
apiVersion: v1
kind: Namespace
metadata:
  name: ranksnoop
  labels:
    # The lower levels forbid hostPID, hostPath and most of these capabilities.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ranksnoop
  namespace: ranksnoop
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: ranksnoop }
  template:
    metadata:
      labels: { app.kubernetes.io/name: ranksnoop }
    spec:
      # It finds jobs among the processes that it can see. It enters each job's network by itself,
      # and so needs no hostNetwork.
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: { kubernetes.io/os: linux }
      # GPU nodes are usually tainted.
      tolerations:
        - { operator: Exists, effect: NoSchedule }
      containers:
        - name: ranksnoop
          image: YOUR-IMAGE
          command: [ranksnoop, watch, --ready, /tmp/ready]
          startupProbe:
            exec: { command: [test, -e, /tmp/ready] }
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 90
          securityContext:
            # Only the recorder stays root.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # With SYS_ADMIN and SYS_PTRACE, the runtime's filter allows every call that is needed.
            seccompProfile: { type: RuntimeDefault }
            # The runtime's profile hides every process that is not under that same profile: the
            # node's own, which may hold a job's port, and those of privileged pods.
            appArmorProfile: { type: Unconfined }
            # Only `privileged` opens /dev/kmsg, so findings lack NVIDIA's Xid errors.
            capabilities:
              drop: [ALL]
              add:
                - SYS_ADMIN # Entering a job's network. It includes BPF and PERFMON.
                - SYS_CHROOT # Entering a job's mounts, so that probes keep none of them busy.
                - SYS_PTRACE # The /proc files of other users' processes, and Python stacks.
                - DAC_READ_SEARCH # Reaching those files.
                - SETUID # Giving up root, and reading a job's files as its user.
                - SETGID # The same.
                - CHOWN # Handing the captures' folder to the user that writes them.
                - NET_ADMIN # Listing firewall rules.
                - NET_RAW # Listing those of legacy iptables.
                - SYS_RESOURCE # Locked memory for eBPF maps. Linux 5.11 and later do without.
          resources:
            requests: { cpu: 50m, memory: 128Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            - { name: captures, mountPath: /var/log/ranksnoop }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # Captures outlive the pod, and `watch` keeps them under 1 GiB.
        - name: captures
          hostPath: { path: /var/log/ranksnoop, type: DirectoryOrCreate }
        - name: tmp
          emptyDir: { medium: Memory, sizeLimit: 1Mi }
