"""Triton kernels for packed groups of patches. Private to moonvit3d.

Each op has one name here, in `reference` (plain PyTorch, same arguments, no Triton needed), in the tests and in
the benchmarks: `attention`, `rope`, `pool_merge` and `add_norm`.
"""
