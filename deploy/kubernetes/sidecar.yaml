# Add this to the pod template of a training job. It needs Kubernetes 1.29 or later, and has not
# run on a cluster. docs/clusters.md explains it.
spec:
  # The sidecar then sees the pod's processes, and no others.
  shareProcessNamespace: true
  initContainers:
    - name: ranksnoop
      # Any image with ranksnoop in it. With nftables too, findings name firewall rules.
      image: YOUR-IMAGE
      # This makes it a sidecar: it starts before the job, and gets TERM after the job has ended.
      restartPolicy: Always
      # Its verdict is in its log, and must not fail the pod.
      command: [sh, -c]
      args:
        - |
          ranksnoop attach --all --dir /captures &
          trap 'kill $!; wait; exit 0' TERM
          wait
          sleep infinity &
          wait
      securityContext:
        privileged: true
      resources:
        requests: { cpu: 50m, memory: 128Mi }
      volumeMounts:
        - { name: ranksnoop-captures, mountPath: /captures }
  volumes:
    # One that all pods share, so that `ranksnoop report` gets every host.
    - name: ranksnoop-captures
      persistentVolumeClaim: { claimName: YOUR-CLAIM }
