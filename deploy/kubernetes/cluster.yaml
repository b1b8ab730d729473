# For the Dask operator. docs/operating.md has the commands, and what the operator cannot do here.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: hybridsched
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler # with workers of its own, which share its memory
          image: hybridsched:latest
          imagePullPolicy: IfNotPresent
          args: [serve, --credentials, /etc/hybridsched]
          ports:
            - {name: tcp-comm, containerPort: 8786}
            - {name: http-dashboard, containerPort: 8787}
          startupProbe:
            httpGet: {path: /health, port: http-dashboard, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: http-dashboard, scheme: HTTPS}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /health, port: http-dashboard, scheme: HTTPS}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            limits: {cpu: "8", memory: 32Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /etc/hybridsched, readOnly: true}
            - {name: home, mountPath: /var/lib/hybridsched}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: credentials
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: hybridsched-server
                  items:
                    - {key: server.pem, path: server.pem}
                    - {key: tokens.json, path: tokens.json}
              - secret:
                  name: hybridsched-worker
                  items:
                    - {key: ca.pem, path: worker/ca.pem}
                    - {key: cluster.pem, path: worker/cluster.pem}
        - name: home
          persistentVolumeClaim: {claimName: hybridsched-state}
        - {name: tmp, emptyDir: {}}
    service: # named hybridsched-scheduler; the operator looks its ports up by these names
      type: ClusterIP
      selector:
        dask.org/cluster-name: hybridsched
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard}
  worker:
    replicas: 2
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
          image: hybridsched:latest
          imagePullPolicy: IfNotPresent
          args: [worker, $(DASK_SCHEDULER_ADDRESS), --credentials, /etc/hybridsched/worker]
          env:
            - name: DASK_SCHEDULER_ADDRESS # the operator's own would begin with tcp://
              value: tls://hybridsched-scheduler:8786
          resources:
            limits: {cpu: "8", memory: 32Gi}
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
---
# Only the API and the dashboard are open to pods outside the cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hybridsched
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: hybridsched}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: hybridsched}
    - ports:
        - {port: http-dashboard}
