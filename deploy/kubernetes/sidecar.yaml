# Add this to the pod template of a training job. It needs Kubernetes 1.29 or later.
# docs/clusters.md explains it.
spec:
  # The sidecar then sees the pod's processes, and no others.
  shareProcessNamespace: true
  initContainers:
    - name: ranksnoop
      # Any image with ranksnoop in it, such as that of deploy/container/Containerfile.
      image: YOUR-IMAGE
      # This makes it a sidecar: it starts before the job, and gets TERM after the job has ended.
      restartPolicy: Always
      # Its verdict is in its log, and must not fail the pod. The job starts once ranksnoop is
      # recording, or has given up, or has had a minute.
      command: [sh, -c]
      args:
        - |
          ranksnoop watch --dir "/captures/$POD" --ready /tmp/ready &
          watch=$!
          trap 'kill $watch; wait $watch; exit 0' TERM
          (sleep 60; touch /tmp/ready) &
          wait $watch
          trap 'exit 0' TERM
          touch /tmp/ready
          sleep infinity &
          wait
      env:
        # `watch` bounds its folder, and must not remove what another pod is writing.
        - name: POD
          valueFrom: { fieldRef: { fieldPath: metadata.name } }
      # Without a probe, the job would start as soon as this container has.
      startupProbe:
        exec: { command: [test, -e, /tmp/ready] }
        periodSeconds: 1
        timeoutSeconds: 10
        failureThreshold: 120
      securityContext:
        privileged: true
        # Whichever user the pod gives the job.
        runAsUser: 0
        runAsNonRoot: false
      resources:
        requests: { cpu: 50m, memory: 128Mi }
      volumeMounts:
        - { name: ranksnoop-captures, mountPath: /captures }
  volumes:
    # One that all pods share, so that `ranksnoop report` gets every host.
    - name: ranksnoop-captures
      persistentVolumeClaim: { claimName: YOUR-CLAIM }
