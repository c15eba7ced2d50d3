# Two workers under Kubernetes. This file has not run on a real cluster.
#
# train.py uses MultiWorkerMirroredStrategy(), which reads TF_CONFIG, and checkpoint_dir="shared-run". The job needs a
# headless Service named `train`, and a ReadWriteMany claim. The grace period is the time that a stopped pod has to save.
#
# Since Kubernetes 1.28, on cgroup v2, the kernel's out-of-memory kill takes every process of a container, the supervisor
# included. So keep --memory-limit below the container's own limit, as 90% does.
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      subdomain: train
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 120
      containers:
        - name: worker
          image: your-image
          workingDir: /app
          resources: {limits: {memory: 32Gi, nvidia.com/gpu: 1}}
          command: [safetrain, run, --memory-limit, 90%, --restarts, "9", train.py]
          env:
            - name: INDEX
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            - name: TF_CONFIG
              value: '{"cluster": {"worker": ["train-0.train:2222", "train-1.train:2222"]},
                       "task": {"type": "worker", "index": $(INDEX)}}'
          volumeMounts: [{name: run, mountPath: /app/shared-run}]
      volumes: [{name: run, persistentVolumeClaim: {claimName: shared-run}}]
