"""Runs code that asks for a GPU on tensors without data, in a CUDA build of torch that has no driver.

`driver` answers torch's questions about the GPU, `device` runs its operations, `values` follows its integers, `rules`
holds what real kernels demand, and `ledger` keeps the accounts. `learner` puts the real learner on all that, and
`process` gives it a process of its own, since none of it can be undone.
"""
