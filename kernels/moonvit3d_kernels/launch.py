"""What every launcher does around its kernel."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from moonvit3d_kernels.tiles import INTERPRETED


def check_runnable(device: torch.device, dtype: torch.dtype) -> None:
    """Raise a ValueError if the kernels cannot give right answers on this device in this dtype."""
    if device.type != "cuda" and not INTERPRETED:
        raise ValueError(
            f"The Triton kernels need a GPU, and the model is on '{device}'. "
            "Use backend='torch', or set TRITON_INTERPRET=1 before Python starts to run them slowly on a CPU."
        )
    if INTERPRETED and dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter computes bfloat16 wrongly. Use float32 or float16.")
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"The Triton kernels do not take {dtype}. Use backend='torch'.")


def on_device_of(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, whichever one holds its arguments."""
    return torch.cuda.device(tensor.get_device())  # -1, a CPU tensor, changes nothing
