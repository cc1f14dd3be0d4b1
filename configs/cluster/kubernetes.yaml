# A cluster with KubeRay 1.6 or later. No live cluster has run it. docs/scaling.md#slurm-and-kubernetes explains the keys.
# Put your own values into kubernetes.local.yaml, which git ignores.
scheduler: kubernetes
context: null  # kubectl's current one
namespace: null
image: skyrl-core  # a repository that you can push to and the nodes can pull from, without a tag
volume_claim: skyrl-core  # a ReadWriteMany claim that exists
mount_path: /shared
secrets: []  # Secrets that exist, whose keys become variables such as DAYTONA_API_KEY
gpus_per_node: null  # as many as trainer.placement.policy_num_gpus_per_node
gpu_memory_gb: null  # such as 80; with it, a job that cannot fit is refused before it is deployed
cpus_per_node: 16
memory: 256Gi
join_sec: 1800  # the image is large
pod: {}  # such as nodeSelector, tolerations or imagePullSecrets
