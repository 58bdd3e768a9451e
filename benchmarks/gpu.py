"""Checks and times the kernels and the whole tower on a GPU, within 8 minutes.

It runs from a checkout, with only torch, triton, einops, timm, safetensors and transformers installed.
`--cpu` runs the same steps at toy sizes under Triton's interpreter, which checks the script and measures nothing.

Usage: python benchmarks/gpu.py [--cpu] [--output results.json]
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TOY = "--cpu" in sys.argv
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]
if TOY:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

import torch  # noqa: E402
import triton  # noqa: E402
from torch import Tensor  # noqa: E402

from moonvit3d import MoonViT3D, MoonViT3DConfig  # noqa: E402
from moonvit3d.checkpoints.families import moonshot  # noqa: E402
from moonvit3d.model.backends.reference import Groups, Ops, TritonOps, VarlenOps  # noqa: E402
from moonvit3d.preprocess import cost  # noqa: E402
from moonvit3d_kernels import attention  # noqa: E402
from moonvit3d_kernels.tiles import Tile  # noqa: E402

DEVICE, DTYPE = (torch.device("cpu"), torch.float16) if TOY else (torch.device("cuda"), torch.bfloat16)
TOLERANCE = 3e-3 if TOY else 2e-2  # relative L2 error to float32
PATCHES, LENGTHS = (64, [32]) if TOY else (16384, [256, 1024, 4096, 16384])
HEADS = {72: 1, 128: 1} if TOY else {72: 16, 128: 12}
DEADLINE = time.monotonic() + 420  # the sweep comes last, and stops here
Row = dict[str, Any]


def milliseconds(work: Callable[[], object]) -> dict[str, float]:
    """Median, and the 20th and 80th percentiles."""
    if TOY:
        start = time.perf_counter()
        work()
        times = [1e3 * (time.perf_counter() - start)]
    else:
        times = sorted(triton.testing.do_bench(work, warmup=25, rep=200, return_mode="all"))
    return {"median": statistics.median(times), "low": times[len(times) // 5], "high": times[len(times) * 4 // 5]}


def error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def compare(call: Callable[[Ops, Tensor], Tensor], x: Tensor, peers: list[str], backward: bool = True) -> Row:
    """One op in each back end: its error to torch's in float32, and its time, forward and backward."""
    exact = x.float().requires_grad_()
    expected = call(Ops(), exact)
    upstream = torch.randn_like(expected).to(DTYPE)
    (expected_gradient,) = torch.autograd.grad(expected, exact, upstream.float())
    row: Row = {}
    for name in ["triton", *peers]:
        try:
            ops = Ops() if name == "torch" else (TritonOps if name == "triton" else VarlenOps)(DEVICE, DTYPE)
            with torch.no_grad():
                row[name] = {
                    "error": error(call(ops, x.clone()), expected),
                    "forward_ms": milliseconds(partial(call, ops, x.clone())),
                }
            if backward:
                leaf = x.clone().requires_grad_()
                gradient = partial(torch.autograd.grad, call(ops, leaf), leaf, upstream, retain_graph=True)
                row[name] |= {
                    "gradient_error": error(gradient()[0], expected_gradient),
                    "backward_ms": milliseconds(gradient),
                }
        except Exception as failure:  # one failure should not cost the rest of a run on a rare machine
            row[name] = {"failure": repr(failure)[:500]}
    ours = row["triton"]
    row["passed"] = "failure" not in ours and ours["error"] < TOLERANCE and ours.get("gradient_error", 0) < TOLERANCE
    for key in ("forward_ms", "backward_ms"):
        if key in ours and key in row[peers[0]]:
            row[key.replace("ms", "speedup")] = row[peers[0]][key]["median"] / ours[key]["median"]
    return row


def attention_rows() -> Iterator[Row]:
    ragged = [(1, 1, length) for length in ([1, 65] if TOY else [1, 63, 65, 8193, *[60] * 100])]
    for head_size, heads in HEADS.items():
        for label, grids in [*((n, [(1, 1, n)] * (PATCHES // n)) for n in LENGTHS), ("ragged", ragged)]:
            groups, qkv = Groups(grids), randn(sum(n for _, _, n in grids), 3, heads, head_size)
            row = compare(
                lambda ops, x, groups=groups: ops.attention(x, groups), qkv, ["torch" if TOY else "varlen_attn"]
            )
            if "forward_ms" in row["triton"]:
                flops = sum(4 * n * n * heads * head_size for _, _, n in grids)
                row["forward_tflops"] = flops / row["triton"]["forward_ms"]["median"] / 1e9
            yield {"op": "attention", "head_size": head_size, "group_patches": label, **row}


def other_rows() -> Iterator[Row]:
    width, groups = 72 * HEADS[72], Groups([(4, 4, PATCHES // 16)])
    angles = torch.randn(PATCHES, 36, device=DEVICE)
    rotary, x, update = torch.stack([angles.cos(), angles.sin()], dim=-1), randn(PATCHES, width), randn(PATCHES, width)
    yield {"op": "rope", **compare(lambda ops, x: ops.rope(x, rotary), randn(PATCHES, 3, HEADS[72], 72), ["torch"])}
    yield {"op": "pool_merge", **compare(lambda ops, x: ops.pool_merge(x, groups, 2), x, ["torch"])}
    for kind in (torch.nn.LayerNorm, torch.nn.RMSNorm):
        norms = {dtype: kind(width, eps=1e-5, device=DEVICE, dtype=dtype) for dtype in (DTYPE, torch.float32)}
        row = compare(
            lambda ops, x, norms=norms: ops.add_norm(x, update, norms[x.dtype])[1], x, ["torch"], backward=False
        )
        yield {"op": "add_norm", "norm": kind.__name__, **row}


@torch.no_grad()
def tower_rows() -> Iterator[Row]:
    import transformers

    sizes = (
        {"hidden_size": 72, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1} if TOY else {}
    )
    config = MoonViT3DConfig(projector="none", **sizes)
    with DEVICE:
        ours, theirs = MoonViT3D(config), None
        if hasattr(transformers, "Kimi_K25VisionModel"):  # older releases have no K2.5
            theirs = transformers.Kimi_K25VisionModel(transformers.Kimi_K25VisionConfig(**sizes)).eval()
            ours.load_state_dict(moonshot.convert(config, theirs.state_dict())[1])
            theirs.to(DTYPE)
    ours.to(DTYPE).float()  # rounds the weights, so that the float32 pass has the same ones

    for grids in [[(2, 4, 4)]] if TOY else [[(1, 64, 64)] * 2, [(4, 16, 16)] * 16, [(4, 50, 86)]]:
        grid_thw = torch.tensor(grids)
        pixels = randn(int(grid_thw.prod(1).sum()), 3, 14, 14)
        ours.tower.backend = "torch"
        expected = ours.float().tower(pixels, grid_thw)
        ours.to(DTYPE)
        row: Row = {
            "op": "tower",
            "grids": grids,
            "tflop": sum(cost.group_flops(config, grid) for grid in grids) / 1e12,
        }
        if theirs:
            run = partial(theirs, pixels, grid_thw.to(DEVICE))
            row["transformers"] = {"error": error(run().pooler_output, expected), "forward_ms": milliseconds(run)}
        for backend in ("torch", "auto", "triton"):
            ours.tower.backend, run = backend, partial(ours.tower, pixels, grid_thw)
            row[backend] = {
                "ops": ours.tower.ops().name,
                "error": error(run(), expected),
                "forward_ms": milliseconds(run),
            }
        if theirs:
            row["forward_speedup"] = row["transformers"]["forward_ms"]["median"] / row["auto"]["forward_ms"]["median"]
        if not TOY:
            torch.cuda.set_sync_debug_mode("error")  # raises if the pass waits for the device
            try:
                run()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        yield row | {"passed": row["triton"]["error"] < max(TOLERANCE, 2 * row["torch"]["error"])}


def sweep_rows() -> Iterator[Row]:
    forward = [(128, 64, 8, 3), (128, 64, 4, 3), (128, 128, 8, 2), (128, 128, 8, 3), (64, 64, 4, 3), (256, 64, 8, 3)]
    backward = [(128, 32, 8, 3), (128, 64, 8, 2), (64, 64, 4, 2), (64, 32, 4, 3)]
    length = LENGTHS[0] if TOY else 4096
    grid_thw = torch.tensor([(1, 1, length)] * (PATCHES // length))
    for head_size, heads in HEADS.items():
        qkv = randn(PATCHES, 3, heads, head_size)
        output, log_sum_exp = attention.launch_forward(qkv, grid_thw)
        for direction, shapes, launch in (
            ("forward", forward, partial(attention.launch_forward, qkv, grid_thw)),
            ("backward", backward, partial(attention.launch_backward, qkv, grid_thw, output, log_sum_exp, output)),
        ):
            for tile in (Tile(*shape) for shape in shapes[: 1 if TOY else None]):
                row = {"op": "sweep", "direction": direction, "head_size": head_size, "tile": tile._asdict()}
                try:
                    yield row | (
                        {"ms": milliseconds(partial(launch, tile))}
                        if time.monotonic() < DEADLINE
                        else {"skipped": "no time left"}
                    )
                except triton.runtime.errors.OutOfResources as failure:
                    yield row | {"skipped": str(failure)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--output", type=Path, help="where to write the results as JSON")
    output = parser.parse_args().output
    if not TOY and not torch.cuda.is_available():
        sys.exit("There is no GPU here. --cpu checks the script without one.")
    torch.manual_seed(0)
    device = "cpu, interpreted: the times mean nothing" if TOY else torch.cuda.get_device_name()
    results: Row = {"device": device, "torch": torch.__version__, "triton": triton.__version__, "rows": []}
    for rows in (attention_rows, other_rows, tower_rows, sweep_rows):
        for row in rows():
            print(json.dumps(row), flush=True)
            results["rows"].append(row)
            if output:
                output.write_text(json.dumps(results, indent=1) + "\n")  # kept current, in case a later step dies
    failed = [row["op"] for row in results["rows"] if not row.get("passed", True)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
