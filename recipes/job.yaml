# Two workers. For one, leave out the Service, the three lines about completions, and `env`.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: runs}
spec:
  # Workers on several nodes read it, and a pod may come back on another.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # Each survivor of a lost worker exits with 1 and counts. So does a bug, which is tried as often.
  backoffLimit: 200
  podFailurePolicy:
    rules:
      # A preemption, an eviction or a lost node.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # Experiment.max_run_secs, or a SIGTERM to any worker.
      - action: Ignore
        onExitCodes: {operator: In, values: [75, 143]}
      # A mistake in the config, which no retry mends.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # One step and one save.
      containers:
        - name: train
          image: your-image
          # No shell in between, so that SIGTERM reaches the trainer.
          command: [epicycle, --gin_file=experiment.gin, --model_dir=/runs/one]
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "1"}
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: TF_CONFIG
              value: >-
                {"cluster": {"worker": ["train-0.train:2222", "train-1.train:2222"]},
                "task": {"type": "worker", "index": $(INDEX)}}
          volumeMounts: [{name: runs, mountPath: /runs}]
      volumes: [{name: runs, persistentVolumeClaim: {claimName: runs}}]
