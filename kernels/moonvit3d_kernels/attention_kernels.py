"""Flash attention over packed sequences, forward and backward, reading q, k and v in place from the `wqkv` output.

A head is held as two tiles, `main` and `tail` (see `split_head`). Scores are in base 2, so that `exp2` serves.
A key's weight enters as its logarithm, added to its scores; without weights that code is compiled out.
The backward pass recomputes them from the saved log-sum-exp. One kernel owns the rows of dq and another those of
dk and dv, so there are no atomics and the result is the same on every run.
"""

from __future__ import annotations

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load(
    base: tl.tensor, first: tl.tensor, length: tl.tensor,
    ROWS: tl.constexpr, STRIDE: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """ROWS rows of one head, as (main, tail); zero past the head and, if RAGGED, past the sequence's last row."""
    rows = tl.arange(0, ROWS)[:, None]
    pointers = base + tl.cast(first, tl.int64) * STRIDE + rows * STRIDE
    inside = first + rows < length if RAGGED else rows >= 0
    columns = tl.arange(0, MAIN)[None, :]
    main = tl.load(pointers + columns, mask=inside & (columns < D), other=0.0)
    tail = main  # a stand-in that nothing reads when there is no tail
    if TAIL:
        rest = MAIN + tl.arange(0, TAIL)[None, :]
        tail = tl.load(pointers + rest, mask=inside & (rest < D), other=0.0)
    return main, tail


@triton.jit
def _store(
    base: tl.tensor, first: tl.tensor, length: tl.tensor, main: tl.tensor, tail: tl.tensor,
    ROWS: tl.constexpr, STRIDE: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.arange(0, ROWS)[:, None]
    pointers = base + tl.cast(first, tl.int64) * STRIDE + rows * STRIDE
    inside = first + rows < length
    columns = tl.arange(0, MAIN)[None, :]
    tl.store(pointers + columns, main.to(base.dtype.element_ty), mask=inside & (columns < D))
    if TAIL:
        rest = MAIN + tl.arange(0, TAIL)[None, :]
        tl.store(pointers + rest, tail.to(base.dtype.element_ty), mask=inside & (rest < D))


@triton.jit
def _row_products(a: tl.tensor, a_tail: tl.tensor, b: tl.tensor, b_tail: tl.tensor, TAIL: tl.constexpr) -> tl.tensor:
    """a @ b.T over a whole head. "ieee" keeps float32 from becoming TF32, and leaves half precision alone."""
    products = tl.dot(a, tl.trans(b), input_precision="ieee")
    if TAIL:
        products = tl.dot(a_tail, tl.trans(b_tail), products, input_precision="ieee")
    return products


@triton.jit
def _accumulate(
    total: tl.tensor, total_tail: tl.tensor, weights: tl.tensor, b: tl.tensor, b_tail: tl.tensor, TAIL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """total + weights @ b over a whole head."""
    weights = weights.to(b.dtype)
    total = tl.dot(weights, b, total, input_precision="ieee")
    if TAIL:
        total_tail = tl.dot(weights, b_tail, total_tail, input_precision="ieee")
    return total, total_tail


@triton.jit
def _zeros(ROWS: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.zeros((ROWS, MAIN), tl.float32), tl.zeros((ROWS, TAIL if TAIL else 1), tl.float32)


@triton.jit
def _program_block(blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of the block table. The start is int64: K2.5's qkv passes 2^31 elements at 621,000 patches."""
    row = blocks + 3 * tl.program_id(0)
    return tl.load(row).to(tl.int64), tl.load(row + 1), tl.load(row + 2)


@triton.jit
def _softmax_step(
    q: tl.tensor, q_tail: tl.tensor, out: tl.tensor, out_tail: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
    keys: tl.tensor, first: tl.tensor, length: tl.tensor,
    SCALE: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    BLOCK_N: tl.constexpr, RAGGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold BLOCK_N more keys into the running softmax."""
    k, k_tail = _load(keys, first, length, BLOCK_N, 3 * WIDTH, D, MAIN, TAIL, RAGGED)
    v, v_tail = _load(keys + WIDTH, first, length, BLOCK_N, 3 * WIDTH, D, MAIN, TAIL, RAGGED)
    scores = _row_products(q, q_tail, k, k_tail, TAIL)  # (BLOCK_M, BLOCK_N)
    if RAGGED:
        scores = tl.where(first + tl.arange(0, BLOCK_N)[None, :] < length, scores, float("-inf"))
    # In base 2. Scaling after the maximum leaves one fused multiply-add per score.
    new_max = tl.maximum(row_max, tl.max(scores, 1) * (SCALE * LOG2_E))
    weights = tl.exp2(scores * (SCALE * LOG2_E) - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    out, out_tail = _accumulate(out * decay[:, None], out_tail * decay[:, None], weights, v, v_tail, TAIL)
    return out, out_tail, new_max, row_sum * decay + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["patches"])
def attention_forward_kernel(
    qkv: tl.tensor, output: tl.tensor, log_sum_exp: tl.tensor,
    blocks: tl.tensor, patches: tl.tensor,
    SCALE: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    start, length, first = _program_block(blocks)
    head = tl.program_id(1)
    queries = qkv + start * (3 * WIDTH) + head * D
    q, q_tail = _load(queries, first, length, BLOCK_M, 3 * WIDTH, D, MAIN, TAIL, True)
    out, out_tail = _zeros(BLOCK_M, MAIN, TAIL)
    row_max = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)

    whole = length // BLOCK_N * BLOCK_N  # only the last step needs a mask
    for key in range(0, whole, BLOCK_N):
        out, out_tail, row_max, row_sum = _softmax_step(
            q, q_tail, out, out_tail, row_max, row_sum, queries + WIDTH, key, length,
            SCALE, WIDTH, D, MAIN, TAIL, BLOCK_N, False,
        )  # fmt: skip
    if whole < length:
        out, out_tail, row_max, row_sum = _softmax_step(
            q, q_tail, out, out_tail, row_max, row_sum, queries + WIDTH, whole, length,
            SCALE, WIDTH, D, MAIN, TAIL, BLOCK_N, True,
        )  # fmt: skip

    share = 1.0 / row_sum[:, None]
    _store(
        output + start * WIDTH + head * D, first, length, out * share, out_tail * share, BLOCK_M, WIDTH, D, MAIN, TAIL
    )
    rows = first + tl.arange(0, BLOCK_M)
    tl.store(log_sum_exp + head.to(tl.int64) * patches + start + rows, row_max + tl.log2(row_sum), mask=rows < length)


@triton.jit(do_not_specialize=["patches"])
def attention_dq_kernel(
    qkv: tl.tensor, output: tl.tensor, log_sum_exp: tl.tensor, d_output: tl.tensor,
    deltas: tl.tensor, d_qkv: tl.tensor, blocks: tl.tensor, patches: tl.tensor,
    SCALE: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dq, and each row's `delta = output . d_output` for the next kernel."""
    start, length, first = _program_block(blocks)
    head = tl.program_id(1)
    in_qkv, in_output = start * (3 * WIDTH) + head * D, start * WIDTH + head * D
    q, q_tail = _load(qkv + in_qkv, first, length, BLOCK_M, 3 * WIDTH, D, MAIN, TAIL, True)
    out, out_tail = _load(output + in_output, first, length, BLOCK_M, WIDTH, D, MAIN, TAIL, True)
    do, do_tail = _load(d_output + in_output, first, length, BLOCK_M, WIDTH, D, MAIN, TAIL, True)
    delta = tl.sum(out.to(tl.float32) * do.to(tl.float32), 1)
    if TAIL:
        delta += tl.sum(out_tail.to(tl.float32) * do_tail.to(tl.float32), 1)
    rows = first + tl.arange(0, BLOCK_M)
    per_row = head.to(tl.int64) * patches + start + rows
    tl.store(deltas + per_row, delta, mask=rows < length)
    normaliser = tl.load(log_sum_exp + per_row, mask=rows < length, other=0.0)

    dq, dq_tail = _zeros(BLOCK_M, MAIN, TAIL)
    for key in range(0, length, BLOCK_N):
        k, k_tail = _load(qkv + in_qkv + WIDTH, key, length, BLOCK_N, 3 * WIDTH, D, MAIN, TAIL, True)
        v, v_tail = _load(qkv + in_qkv + 2 * WIDTH, key, length, BLOCK_N, 3 * WIDTH, D, MAIN, TAIL, True)
        columns = key + tl.arange(0, BLOCK_N)[None, :]
        exponents = _row_products(q, q_tail, k, k_tail, TAIL) * (SCALE * LOG2_E)
        weights = tl.exp2(tl.where(columns < length, exponents - normaliser[:, None], float("-inf")))
        d_scores = weights * (_row_products(do, do_tail, v, v_tail, TAIL) - delta[:, None])
        dq, dq_tail = _accumulate(dq, dq_tail, d_scores, k, k_tail, TAIL)
    _store(d_qkv + in_qkv, first, length, dq * SCALE, dq_tail * SCALE, BLOCK_M, 3 * WIDTH, D, MAIN, TAIL)


@triton.jit(do_not_specialize=["patches"])
def attention_dkv_kernel(
    qkv: tl.tensor, log_sum_exp: tl.tensor, d_output: tl.tensor, deltas: tl.tensor,
    d_qkv: tl.tensor, blocks: tl.tensor, patches: tl.tensor,
    SCALE: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    start, length, first = _program_block(blocks)
    head = tl.program_id(1)
    in_qkv, in_output = start * (3 * WIDTH) + head * D, start * WIDTH + head * D
    k, k_tail = _load(qkv + in_qkv + WIDTH, first, length, BLOCK_M, 3 * WIDTH, D, MAIN, TAIL, True)
    v, v_tail = _load(qkv + in_qkv + 2 * WIDTH, first, length, BLOCK_M, 3 * WIDTH, D, MAIN, TAIL, True)

    dk, dk_tail = _zeros(BLOCK_M, MAIN, TAIL)
    dv, dv_tail = _zeros(BLOCK_M, MAIN, TAIL)
    for query in range(0, length, BLOCK_N):
        q, q_tail = _load(qkv + in_qkv, query, length, BLOCK_N, 3 * WIDTH, D, MAIN, TAIL, True)
        do, do_tail = _load(d_output + in_output, query, length, BLOCK_N, WIDTH, D, MAIN, TAIL, True)
        rows = query + tl.arange(0, BLOCK_N)
        per_row = head.to(tl.int64) * patches + start + rows
        normaliser = tl.load(log_sum_exp + per_row, mask=rows < length, other=float("inf"))  # weight 0 past the end
        delta = tl.load(deltas + per_row, mask=rows < length, other=0.0)
        exponents = _row_products(k, k_tail, q, q_tail, TAIL) * (SCALE * LOG2_E)
        weights = tl.exp2(tl.minimum(exponents - normaliser[None, :], 1.0))  # the bound touches only rows not stored
        dv, dv_tail = _accumulate(dv, dv_tail, weights, do, do_tail, TAIL)
        d_scores = weights * (_row_products(v, v_tail, do, do_tail, TAIL) - delta[None, :])
        dk, dk_tail = _accumulate(dk, dk_tail, d_scores, q, q_tail, TAIL)
    _store(d_qkv + in_qkv + WIDTH, first, length, dk * SCALE, dk_tail * SCALE, BLOCK_M, 3 * WIDTH, D, MAIN, TAIL)
    _store(d_qkv + in_qkv + 2 * WIDTH, first, length, dv, dv_tail, BLOCK_M, 3 * WIDTH, D, MAIN, TAIL)
