"""Kernels for packed sequences of patches: Triton's here, and C++ ones in `cpu`. Private to moonvit3d.

Each op has one name here, in `reference` (plain PyTorch, same arguments, no Triton needed), in the tests and in
the benchmarks: `attention`, `rope`, `pool_merge` and `add_norm`.
"""
