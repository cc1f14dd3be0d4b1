# The production defaults, which skyrl_core/config/schema.py defines and explains.
defaults:
  - schema
