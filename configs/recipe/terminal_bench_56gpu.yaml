# @package _global_
# terminus-2 on Daytona with an 8B Qwen3, on 14 nodes of 4 GPUs: 8 train and 48 serve.
# The values are those of OpenThoughts-Agent's 56GPU_seqmean_arm0 recipe; those that equal our defaults are left out,
# and so are its organisation on the Hub and its micro-batches of one episode.
# Set trainer.policy.model.path and data.train_data.
trainer:
  algorithm:
    advantage_estimator: rloo_n
    loss_reduction: sequence_mean
    use_kl_loss: false
    kl_loss_coef: 0.0
    eps_clip_high: 0.05  # acts with several updates a batch, or clip_reference=sampler
  policy:
    optimizer_config:
      lr: 8.0e-6  # tuned with bf16 weights, which lose small updates; our fp32 masters keep them
      weight_decay: 0.0
      max_grad_norm: 0.9
    fsdp_config:
      fsdp_size: 4  # each node holds one copy
  ref:
    fsdp_config:
      fsdp_size: 4
  placement:
    colocate_all: false
    policy_num_nodes: 2
    ref_num_nodes: 2
  fully_async:
    max_staleness_steps: 16
    num_parallel_generation_workers: 338
  epochs: 2
  max_steps: 80
  train_batch_size: 64
  policy_mini_batch_size: 64
  micro_forward_batch_size_per_gpu: 4
  max_prompt_length: 999999
  eval_batch_size: 64
  eval_interval: 999999  # only after the last step
  eval_before_train: false
  ckpt_interval: 2
  hf_save_interval: 5
  project_name: OpenThoughts-Agent
  tracker_commit_each_step: true

generator:
  num_inference_engines: 48
  inference_engine_tensor_parallel_size: 1
  n_samples_per_prompt: 8
  eval_n_samples_per_prompt: 8
  gpu_memory_utilization: 0.75
  max_num_seqs: 24
  max_num_batched_tokens: 65536
  enable_http_endpoint: true
  max_turns: 999999
  sampling_params:
    max_generate_length: 4096
    temperature: 0.7
    top_p: 0.95
    top_k: 20
  engine_init_kwargs:
    max_model_len: 32768
    # Qwen3's own template drops earlier reasoning, which would make a branch of every turn.
    custom_chat_template_chat_completion_path: chat_templates/qwen3_thinking_acc.jinja2

terminal_bench_config:
  harbor:
    max_episodes: 999999  # time and context end an episode
    override_timeout_sec: 900
    verifier_override_timeout_sec: 120
    enable_summarize: false
    interleaved_thinking: true
    strict_json_parser: true
    extra_body:
      chat_template_kwargs:
        enable_thinking: true
    trajectory_config:
      raw_content: true
    enable_episode_logging: false
    enable_pane_logging: false
    record_terminal_session: false
    log_level: INFO

    n_concurrent_trials: 675
    override_cpus: 1
    override_memory_mb: 2048
    override_storage_mb: 2048
    auto_snapshot: true

    max_retries: 3
    min_wait_sec: 60.0  # long enough for a provider's rate limit to pass
    max_wait_sec: 600.0
    exclude_exceptions:
      - VerifierTimeoutError
      - VerifierRuntimeError
      - RewardFileNotFoundError
      - RewardFileEmptyError
      - VerifierOutputParseError

    # These lists leave overflows and missing rewards untrained, so a failing model gains by them: see docs/tasks.md#trials.
    passthrough_exceptions: [AgentTimeoutError]  # what was done in time is verified and trained
    default_error_treatment: zero
    mask_exceptions:
      - DaytonaError
      - EnvironmentStartTimeoutError
      - NetworkError
      - ConnectionError
      - RewardFileNotFoundError
      - RewardFileEmptyError
      - AgentEnvironmentTimeoutError
      - ContextLengthExceededError
  model_info:
    max_input_tokens: 32000
    max_output_tokens: 4096
  trace_upload:
    enabled: true  # without a repo_org, the traces stay in the run's folder
