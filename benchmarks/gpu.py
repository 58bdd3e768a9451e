"""Checks and times each kernel and the whole pipeline on a GPU. It starts no row after 8 minutes.

The tower on each back end is checked by `moonvit3d verify k2.5`.

It runs from a bare checkout, without av or a model hub. Weights are random. Errors are relative L2, against torch's
ops in float32. `--cpu` runs each kind of row at toy sizes under Triton's interpreter, which checks the script and
measures nothing.

Usage: python benchmarks/gpu.py [--cpu] [--only attention tower ...] [--output results.json]
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOY = "--cpu" in sys.argv
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]
if TOY:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

import numpy as np  # noqa: E402
import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
import triton  # noqa: E402
from torch import Tensor  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from moonvit3d import Clip, Encoder, MoonViT3D, MoonViT3DConfig  # noqa: E402
from moonvit3d.architectures import ARCHITECTURES  # noqa: E402
from moonvit3d.model.layout import offsets_of, packed_layout  # noqa: E402
from moonvit3d_kernels import add_norm, attention, pool_merge, reference, rope  # noqa: E402
from moonvit3d_kernels.tiles import Tile  # noqa: E402
from supervising import Case, Row, describe_failure, run_cases  # noqa: E402

DEVICE, DTYPE = (torch.device("cpu"), torch.float16) if TOY else (torch.device("cuda"), torch.bfloat16)
TOLERANCE = 3e-3 if TOY else 2e-2
PATCHES, LENGTHS = (64, [32]) if TOY else (16384, [256, 1024, 4096, 16384])
HEADS = {72: 1} if TOY else {64: 12, 72: 16, 128: 12}  # by head size: SigLIP-base, K2.5 and K3
TOY_SIZES = {"hidden_size": 72, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
Op = Callable[[Tensor], Tensor]


def milliseconds(work: Callable[[], object]) -> dict[str, float]:
    """Median, and the 20th and 80th percentiles."""
    times = sorted([1e3 * wall_seconds(work)] if TOY else triton.testing.do_bench(work, rep=200, return_mode="all"))
    return {"median": statistics.median(times), "low": times[len(times) // 5], "high": times[len(times) * 4 // 5]}


def wall_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def attempt(measure: Callable[[], Row]) -> Row:
    """A contender that cannot run here is recorded as such, beside those that can."""
    try:
        return measure()
    except Exception as failure:
        return describe_failure(failure)


def is_right(result: Row, tolerance: float = TOLERANCE) -> bool:
    return "error" in result and result["error"] < tolerance and result.get("gradient_error", 0) < tolerance


def compare(ours: Op, plain: Op, peers: dict[str, Op], x: Tensor, backward: bool = True) -> Row:
    """One op in our kernel and in each peer: errors and times, and the speed-up over the fastest peer that is right."""
    exact = x.float().requires_grad_()
    expected = plain(exact)
    upstream = torch.randn_like(expected).to(DTYPE)
    (expected_gradient,) = torch.autograd.grad(expected, exact, upstream.float())

    def forward_pass(op: Op) -> Row:
        return {"error": error(op(x), expected.detach()), "forward_ms": milliseconds(partial(op, x))}

    def backward_pass(op: Op) -> Row:
        leaf = x.clone().requires_grad_()
        gradient = partial(torch.autograd.grad, op(leaf), leaf, upstream, retain_graph=True)
        return {"gradient_error": error(gradient()[0], expected_gradient), "backward_ms": milliseconds(gradient)}

    row: Row = {}
    for name, op in (peers | {"triton": ours}).items():  # ours is last, so that its fault cannot spoil a peer
        row[name] = attempt(partial(forward_pass, op)) | (attempt(partial(backward_pass, op)) if backward else {})
    for direction in ("forward", "backward"):
        key = f"{direction}_ms"
        times = {name: row[name][key]["median"] for name in peers if is_right(row[name]) and key in row[name]}
        if times and key in row["triton"]:
            best = min(times, key=times.__getitem__)
            row[f"{direction}_speedup"] = {"over": best, "ratio": times[best] / row["triton"][key]["median"]}
    return row | {"passed": is_right(row["triton"]) and "failure" not in row["triton"]}


def dense_attention(qkv: Tensor, length: int, kernel: SDPBackend) -> Tensor:
    q, k, v = qkv.unflatten(0, (-1, length)).permute(2, 0, 3, 1, 4).unbind()
    with sdpa_kernel(kernel):
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1)


def varlen_attention(qkv: Tensor, offsets: Tensor, longest: int) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn(*qkv.unbind(1), offsets, offsets, longest, longest)


def measure_attention(head_size: int, lengths: list[int]) -> Row:
    heads, cu_seqlens = HEADS[head_size], offsets_of(torch.tensor(lengths)).int()
    ours, plain = (partial(m.attention, cu_seqlens=cu_seqlens) for m in (attention, reference))
    peers = {"torch": plain}
    peers["varlen_attn"] = partial(varlen_attention, offsets=cu_seqlens.to(DEVICE), longest=max(lengths))
    if len(set(lengths)) == 1:
        peers["cudnn"] = partial(dense_attention, length=lengths[0], kernel=SDPBackend.CUDNN_ATTENTION)
        peers["flash"] = partial(dense_attention, length=lengths[0], kernel=SDPBackend.FLASH_ATTENTION)
    row = compare(ours, plain, peers, randn(sum(lengths), 3, heads, head_size))
    if "forward_ms" in row["triton"]:
        flops = sum(4 * n * n * heads * head_size for n in lengths)
        row["forward_tflops"] = flops / row["triton"]["forward_ms"]["median"] / 1e9
    return row


def measure_row_op(name: str, rms: bool = False) -> Row:
    """The kernels that sweep over rows, at K2.5's width."""
    width, grid_thw = 72 * HEADS[72], torch.tensor([(4, 4, PATCHES // 16)])
    layout = packed_layout(grid_thw, PATCHES, MoonViT3DConfig(), DEVICE)
    if name == "rope":
        ours, plain = (partial(module.rope, rotary=layout.sequences.rotary) for module in (rope, reference))
        return compare(ours, plain, {"torch": plain}, randn(PATCHES, 3, HEADS[72], 72))
    if name == "pool_merge":
        where = {"index": layout.pool_index, "offsets": layout.pool_offsets}
        ours, plain = (partial(module.pool_merge, **where) for module in (pool_merge, reference))
        return compare(ours, plain, {"torch": plain}, randn(PATCHES, width))

    update, weight, bias = randn(PATCHES, width), randn(width), randn(width)

    def normed(op: Callable[..., tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
        return op(x, update, weight.to(x.dtype), None if rms else bias.to(x.dtype), 1e-5, rms)[1]

    ours, plain = (partial(normed, module.add_norm) for module in (add_norm, reference))
    return compare(ours, plain, {"torch": plain}, randn(PATCHES, width), backward=False)


def random_model(architecture: str) -> MoonViT3D:
    """In float32, with weights that `DTYPE` holds exactly."""
    with DEVICE:
        model = MoonViT3D(replace(ARCHITECTURES[architecture], projector="none", **TOY_SIZES if TOY else {}))
    return model.eval().to(DTYPE).float()


@torch.no_grad()
def tower_waits_for_device(model: MoonViT3D) -> bool:
    work = partial(model.tower, randn(1024, 3, *[model.config.patch_size] * 2), torch.tensor([(4, 16, 16)]))
    work()  # "auto" times its candidates on first use
    torch.cuda.set_sync_debug_mode("error")
    try:
        return "synchroniz" in attempt(lambda: {"result": work()}).get("failure", "")
    finally:
        torch.cuda.set_sync_debug_mode("default")


def measure_pipeline(architecture: str, frames: int, width: int, height: int) -> Row:
    """From decoded frames on the host to vectors on the host, by the wall clock: resizing and uploads included."""
    model = random_model(architecture)
    clip = Clip(np.random.default_rng(0).integers(0, 256, (frames, height, width, 3), dtype=np.uint8), fps=2)
    model.tower.backend = "torch"
    expected = Encoder(model).encode(clip, tokens=False).vectors
    encode = partial(Encoder(model.to(DTYPE)).encode, clip, tokens=False)

    def measure(backend: str) -> Row:
        model.tower.backend = backend
        vectors = encode().vectors
        seconds = statistics.median(wall_seconds(encode) for _ in range(1 if TOY else 3))
        result = {"error": error(vectors, expected), "frames_per_second": frames / seconds}
        return result if TOY else result | {"tower_waits_for_device": tower_waits_for_device(model)}

    row = {backend: attempt(partial(measure, backend)) for backend in ("torch", "auto")}
    tolerance = max(TOLERANCE, 2 * row["torch"].get("error", 0))
    return row | {"cpu_threads": torch.get_num_threads(), "passed": is_right(row["auto"], tolerance)}


@lru_cache(maxsize=1)
def sweep_problem(head_size: int) -> tuple[Tensor, ...]:
    """qkv, cu_seqlens, the upstream gradient, and the right output and gradient. No tile divides the last length."""
    lengths = [32, 29] if TOY else [4096, 4096, 4096, 4093]
    qkv, cu_seqlens = randn(sum(lengths), 3, HEADS[head_size], head_size), offsets_of(torch.tensor(lengths)).int()
    exact = qkv.float().requires_grad_()
    expected, upstream = reference.attention(exact, cu_seqlens), torch.randn_like(qkv[:, 0])
    return qkv, cu_seqlens, upstream, expected.detach(), *torch.autograd.grad(expected, exact, upstream.float())


def measure_tile(head_size: int, direction: str, tile: Tile) -> Row:
    qkv, cu_seqlens, upstream, output, gradient = sweep_problem(head_size)
    forward = partial(attention.launch_forward, qkv, cu_seqlens)
    if direction == "forward":
        run, expected = lambda: forward(tile)[0], output
    else:
        run, expected = partial(attention.launch_backward, qkv, cu_seqlens, *forward(), upstream, tile), gradient
    try:
        row = {"error": error(run(), expected), "ms": milliseconds(run)}
    except triton.runtime.errors.OutOfResources as failure:
        return {"skipped": str(failure)}
    return row | {"passed": is_right(row)}


def cases() -> Iterator[Case]:
    """The sweep is last, so that it is what a slow run leaves out."""
    ragged = [1, 65] if TOY else [1, 63, 65, 8193, *[60] * 100]
    for head_size in HEADS:
        for name, lengths in [*((n, [n] * (PATCHES // n)) for n in LENGTHS), ("ragged", ragged)]:
            label = {"op": "attention", "head_size": head_size, "group_patches": name}
            yield label, partial(measure_attention, head_size, lengths)
    for name in ("rope", "pool_merge"):
        yield {"op": name}, partial(measure_row_op, name)
    for rms in (False, True):
        yield {"op": "add_norm", "rms": rms}, partial(measure_row_op, "add_norm", rms)

    clips = [("siglip-base", 256, 1280, 720), ("siglip-base", 1024, 224, 224), ("k2.5", 16, 1280, 720)]
    for name, frames, width, height in [("siglip-base", 5, 64, 48)] if TOY else clips:
        label = {"op": "pipeline", "model": name, "frames": frames, "size": f"{width}x{height}"}
        yield label, partial(measure_pipeline, name, frames, width, height)

    forward = [(128, 64, 8, 3), (128, 64, 8, 3, 128), (128, 64, 4, 3), (128, 128, 8, 2), (128, 128, 8, 3)]
    forward += [(64, 64, 4, 3), (256, 64, 8, 3)]
    backward = [(128, 32, 8, 3), (128, 64, 8, 2), (64, 64, 4, 2), (64, 32, 4, 3)]
    for direction, shapes in (("forward", forward), ("backward", backward)):
        for head_size in HEADS:
            for tile in (Tile(*shape) for shape in shapes[: 1 if TOY else None]):
                label = {"op": "sweep", "direction": direction, "head_size": head_size, "tile": tile._asdict()}
                yield label, partial(measure_tile, head_size, direction, tile)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    kinds = list(dict.fromkeys(label["op"] for label, _ in cases()))
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds, help="the kinds of row to run")
    parser.add_argument("--output", type=Path, help="where to write the results as JSON")
    options = parser.parse_args()
    if not TOY and not torch.cuda.is_available():
        sys.exit("There is no GPU here. --cpu checks the script without one.")

    device = "cpu, interpreted: the times mean nothing" if TOY else torch.cuda.get_device_name()
    results: Row = {"device": device, "torch": torch.__version__, "triton": triton.__version__, "rows": []}
    chosen = [case for case in cases() if case[0]["op"] in options.only]
    for row in run_cases(chosen, row_seconds=110, total_seconds=480):
        print(json.dumps(row), flush=True)
        results["rows"].append(row)
        if options.output:
            options.output.write_text(json.dumps(results, indent=1) + "\n")  # kept current, in case the run is cut off
    failed = [row["op"] for row in results["rows"] if not row.get("passed", True)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


torch.manual_seed(0)  # in the worker too
if __name__ == "__main__":
    main()
