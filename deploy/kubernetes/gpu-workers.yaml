# Pods with one GPU each, for the cluster of cluster.yaml. They need NVIDIA's device plugin.
apiVersion: kubernetes.dask.org/v1
kind: DaskWorkerGroup
metadata:
  name: hybridsched-gpu
spec:
  cluster: hybridsched
  worker:
    replicas: 1
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker # it needs no probe: it restarts its workers, and exits when they cannot join
          image: hybridsched:cuda13
          imagePullPolicy: IfNotPresent
          args: [worker, $(DASK_SCHEDULER_ADDRESS), --credentials, /etc/hybridsched/worker, --gpus, "1"]
          env:
            - name: DASK_SCHEDULER_ADDRESS # the operator's own would begin with tcp://
              value: tls://hybridsched-scheduler:8786
          resources:
            limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /etc/hybridsched/worker, readOnly: true}
            - {name: home, mountPath: /var/lib/hybridsched}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: credentials
          secret: {secretName: hybridsched-worker, defaultMode: 0440}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
