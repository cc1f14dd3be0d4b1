# `terminal_bench_config` and `recipe` stay out of this list: Hydra's `+` refuses a group that is already in it.
defaults:
  - schema
  - trainer: default
  - generator: default
  - data: default
  - _self_
