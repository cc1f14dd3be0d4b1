# Any SLURM cluster whose nodes reach the internet. docs/scaling.md#slurm-and-kubernetes explains the keys.
# Put your own values into slurm.local.yaml, which git ignores, or give them as cluster.KEY=VALUE.
account: null
partition: null
time_limit: "12:00:00"
gpus_per_node: null  # as many as trainer.placement.policy_num_gpus_per_node
gpu_memory_gb: null  # such as 80; with it, a job that cannot fit is refused before it is queued
host_memory_gb: null
gpu_directive: --gres=gpu:{gpus}
cpus_per_node: null  # whole nodes, or the share that goes with some of one node's GPUs
memory: auto  # likewise
directives: []  # such as --exclusive or --exclude=node7
modules: []
environment: {}
network_interface: null  # the one that the node's host name points to
