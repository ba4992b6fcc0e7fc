# Two workers. It needs the JobSet controller: https://jobset.sigs.k8s.io
# For one worker, set `completions` and `parallelism` to 1, and leave out `env`.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: runs}
spec:
  # Workers on several nodes read it, and a pod may come back on another.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
# A worker runs any graph that it is sent, so only the other workers may reach it.
# No ports are listed, since NCCL chooses its own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: train}
spec:
  podSelector:
    matchLabels: {jobset.sigs.k8s.io/jobset-name: train}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {jobset.sigs.k8s.io/jobset-name: train}
---
# A Job doubles its wait after each pod that fails, up to ten minutes, even if told to ignore the
# failure. So this one fails with its first pod, and the JobSet makes a new one at once.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: train}
spec:
  network: {enableDNSHostnames: true, publishNotReadyAddresses: true}
  failurePolicy:
    # A preemption, a lost node or Experiment.max_run_secs is one restart. A bug is tried as often.
    maxRestarts: 200
    restartStrategy: BlockingRecreate  # The old pods have saved before the new ones start.
    rules:
      - name: mistake
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: worker
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0
          podFailurePolicy:
            rules:
              # A mistake in the config, which no retry mends.
              - action: FailJob
                onExitCodes: {operator: In, values: [2]}
          template:
            spec:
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
                        {"cluster": {"worker":
                        ["train-worker-0-0.train:2222", "train-worker-0-1.train:2222"]},
                        "task": {"type": "worker", "index": $(INDEX)}}
                  volumeMounts: [{name: runs, mountPath: /runs}]
              volumes: [{name: runs, persistentVolumeClaim: {claimName: runs}}]
