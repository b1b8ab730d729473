# In a file of its own, so that `kubectl delete -f cluster.yaml` keeps the jobs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hybridsched-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 500Gi
