# The production defaults, which skyrl_core/config defines and explains.
defaults:
  - schema
