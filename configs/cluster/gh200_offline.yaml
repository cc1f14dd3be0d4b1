# Nodes of 4 GH200s on InfiniBand, without internet, like JUPITER's booster. It has not run on such a cluster.
# Put your account, and a HF_HOME that the nodes see, into gh200_offline.local.yaml, which git ignores.
account: null
partition: booster
time_limit: "12:00:00"
gpus_per_node: 4
gpu_memory_gb: 96
host_memory_gb: 480  # 120 for each Grace CPU
gpu_directive: --gres=gpu:{gpus}
modules: []  # Triton needs a C compiler on PATH
network_interface: ib0
environment:
  NCCL_SOCKET_FAMILY: AF_INET
  WANDB_MODE: offline
offline: true
proxy:
  ssh_host: null  # the login node that you launch from
  ssh_options: ["-4"]  # and, for a key of its own, "-i", "$HOME/.ssh/tunnel"
