# @package _global_
# A 135M model learns one-command file tasks. It needs two CPU cores, or one GPU.
trainer:
  policy:
    model:
      path: HuggingFaceTB/SmolLM2-135M-Instruct
    optimizer_config:
      lr: 3.0e-5
      weight_decay: 0.0
  algorithm:
    advantage_estimator: rloo_n
    loss_reduction: sequence_mean
    use_kl_loss: false
  placement:
    colocate_all: false
    policy_num_gpus_per_node: 1
  fully_async:
    max_staleness_steps: 1
  train_batch_size: 4
  micro_train_batch_size_per_gpu: 32
  max_micro_batch_tokens: 4096
  gradient_checkpointing: false
  max_steps: 20
  eval_interval: 20
  max_ckpts_to_keep: 1

generator:
  model_dtype: auto
  inference_engine_tensor_parallel_size: 1
  num_rollout_workers: 1
  n_samples_per_prompt: 8
  gpu_memory_utilization: 0.3  # a single GPU also holds the learner
  max_num_seqs: 64
  sampling_params:
    max_generate_length: 28
    temperature: 0.7
    top_p: 0.95
    top_k: 20
  engine_init_kwargs:
    max_model_len: 1024

data:
  generated_tasks:
    train: 200
    val: 50

terminal_bench_config:
  harbor:
    name: bash-block
    environment_type: bubblewrap
    max_episodes: 1
    n_concurrent_trials: 64
