"""Sets up training on several devices and processes.

`strategies` is the way in: it turns `Experiment.strategy` into `Replicas`, which run a function on
each of this process's `devices`. For a multi-worker run it takes these steps:

1. `cluster_spec` reads the workers' addresses from TF_CONFIG or Slurm.
2. `own_address` finds the one address that this worker is to listen on.
3. `rendezvous` waits until every worker is there, before TensorFlow starts.
4. `listening` keeps TensorFlow's server to that address, by means of `linking_private`.
5. `workers` then lets the processes exchange messages, over TensorFlow's collectives.
6. `heartbeat` passes on signals and the exit code, and ends the process if a worker is lost.

`determinism` switches TensorFlow's deterministic kernels on and off.
"""
