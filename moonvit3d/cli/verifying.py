"""verify."""

import json
import math
import platform
from importlib.metadata import distributions
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from moonvit3d import __version__
from moonvit3d._utils.console import printable
from moonvit3d.architectures import ARCHITECTURES
from moonvit3d.cli.options import AsJson

if TYPE_CHECKING:
    from moonvit3d.verification import Result

_LIBRARIES = {"torch", "torchvision", "triton", "transformers", "numpy", "pillow", "av", "safetensors"}


def verify(
    model: Annotated[
        str, Argument(metavar="MODEL", help=f"A hub id, a folder, or for random weights: {', '.join(ARCHITECTURES)}.")
    ],
    file: Annotated[
        str | None, Argument(metavar="[FILE]", help="An image or a video. Default: a made-up image and clip.")
    ] = None,
    device: Annotated[str | None, Option(help="Check only this one, such as cuda:1. Default: CPU and GPU.")] = None,
    max_patches: Annotated[int, Option(help="Patches per frame. More takes longer.")] = 256,
    as_json: AsJson = False,
) -> None:
    """Check a model's results on this machine.

    It compares our float32 reference with transformers, and then each back end and precision with that reference.
    The exit status is 0 if no comparison fails, even if some were skipped.

    \b
    Example:
      moonvit3d verify moonshotai/Kimi-K2.5
    """
    from moonvit3d import verification
    from moonvit3d.model.backends.primitives import describe_kernels

    results = []
    for result in verification.verify(model, file, device=device, max_patches=max_patches):
        results.append(result)
        if not as_json:
            print("\n".join(map(printable, _describe(result))), end="\n\n", flush=True)
    failed, skipped = (sum(bool(getattr(each, name)) for each in results) for name in ("failure", "skipped"))
    if as_json:
        report = {"format_version": 1, "model": model, "max_patches": max_patches, "passed": not failed}
        print(json.dumps(report | _describe_machine() | {"results": list(map(_to_dict, results))}))
    else:
        print(f"CPU kernels: {describe_kernels()}")
        print(f"{len(results) - failed - skipped} passed, {failed} failed, {skipped} skipped.")
    if failed:
        raise Exit(1)


def _describe(result: "Result") -> list[str]:
    """Of each kind of check, it shows the first that failed, or else the one with the largest error."""
    if result.skipped:
        return [f"{result.name}: skipped, because {result.skipped}"]
    heading = f"{result.name}: " + (f"FAILED, {result.failure}" if result.failure else "passed")
    heading += "" if result.seconds is None else f" ({result.seconds:.3g} s)"
    lines = [heading + (f", picked by {' and '.join(result.picked_by)}" if result.picked_by else "")]
    for kind in dict.fromkeys(check.kind for check in result.checks):
        checks = [check for check in result.checks if check.kind == kind]
        shown = next((check for check in checks if not check.passed), max(checks, key=lambda check: check.error))
        lines.append(f"  {kind:<9}  error {shown.error:7.1e}  tolerance {shown.tolerance:.1e}  {shown.where}")
    return lines


def _to_dict(result: "Result") -> dict[str, Any]:
    checks = [each._asdict() | ({} if math.isfinite(each.error) else {"error": None}) for each in result.checks]
    return vars(result) | {"failure": result.failure, "checks": checks}


def _describe_machine() -> dict[str, Any]:
    import torch

    from moonvit3d.benchmark.results import hardware
    from moonvit3d.model.backends.primitives import describe_kernels

    versions = {each.name.lower(): each.version for each in distributions() if str(each.name).lower() in _LIBRARIES}
    machine = hardware(torch.device("cpu")) | {
        "system": platform.platform(),
        "cpu_kernels": describe_kernels(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
    }
    versions |= {"torch": torch.__version__, "moonvit3d": __version__}
    return {"versions": versions, "hardware": machine}
