"""Inference kernels for a CPU, in C++.

`ops.Kernels` calls them, and `reference` has the same functions in plain PyTorch. `build` compiles one library per
instruction set, and `library` loads the widest that this CPU can run.
"""
