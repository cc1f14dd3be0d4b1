# @package _global_
# Supervised fine-tuning of a small model on one GPU or two CPU cores. Give it data.train_data.
sft:
  enabled: true

trainer:
  policy:
    model:
      path: HuggingFaceTB/SmolLM2-135M-Instruct
    optimizer_config:
      lr: 1.0e-4
      scheduler: cosine
      num_warmup_steps: 2
  placement:
    policy_num_gpus_per_node: 1
  train_batch_size: 8
  micro_train_batch_size_per_gpu: 8
  max_micro_batch_tokens: 8192
  eval_interval: 50
  ckpt_interval: 50
