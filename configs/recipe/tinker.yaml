# @package _global_
# `skyrl-core serve` with a 135M model. It needs two CPU cores, or one GPU.
trainer:
  policy:
    model:
      path: HuggingFaceTB/SmolLM2-135M-Instruct
      lora:
        rank: 32  # the largest that a client may ask for
        alpha: 32
  placement:
    colocate_all: false
    policy_num_gpus_per_node: 1
  micro_train_batch_size_per_gpu: 64
  max_micro_batch_tokens: 2048
  gradient_checkpointing: false

generator:
  model_dtype: auto
  inference_engine_tensor_parallel_size: 1
  gpu_memory_utilization: 0.3  # a single GPU also holds the learner
  max_num_seqs: 64
  engine_init_kwargs:
    max_model_len: 4096
