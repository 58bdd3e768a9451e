"""When a back end may compute a block without calling its submodules: only if nobody could tell.

Hooks, adapters, tracers and FLOP counters can.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as global_hooks
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes

from moonvit3d.model.backends.int8 import Int8Linear
from moonvit3d.model.block import Block, Mlp, Norm

_NORM, _LINEAR = (nn.LayerNorm, nn.RMSNorm), (nn.Linear, Int8Linear)
_STOCK_TYPES: dict[str, tuple[type[nn.Module], ...]] = {
    "": (Block,),
    "norm0": _NORM,
    "wqkv": _LINEAR,
    "wo": _LINEAR,
    "norm1": _NORM,
    "mlp": (Mlp,),
    "mlp.fc1": _LINEAR,
    "mlp.act": (nn.GELU,),
    "mlp.fc2": _LINEAR,
}


def is_plain_inference(x: Tensor) -> bool:
    """Whether x is just memory: no gradient is wanted, and nothing traces, counts, transforms or casts it."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_grad_enabled())  # type: ignore[attr-defined,no-untyped-call]
        and not torch.is_autocast_enabled(x.device.type)
        and not dispatch_modes()
        and type(x) in (Tensor, nn.Parameter)
        and torch.func.debug_unwrap(x) is x
        and forward_ad.unpack_dual(x).tangent is None
    )


def is_stock(block: nn.Module) -> TypeGuard[Block]:
    """Whether the block is as it was built: no hook, adapter, replaced submodule or compiled forward."""
    return all(
        type(module) in _STOCK_TYPES.get(name, ()) and is_untouched(module) and _has_stock_settings(module)
        for name, module in block.named_modules(remove_duplicate=False)
    )


def is_untouched(module: nn.Module) -> bool:
    return (
        not (module._forward_hooks or module._forward_pre_hooks or module._compiled_call_impl)
        and not (global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks)
        and "forward" not in vars(module)
        and all(map(is_plain_inference, module.parameters(recurse=False)))
    )


def _has_stock_settings(module: nn.Module) -> bool:
    if isinstance(module, Block):
        return not module.drops_paths
    if isinstance(module, nn.GELU):
        return module.approximate == "tanh"
    return not isinstance(module, _NORM) or (module.weight is not None and module.eps is not None)


def norm_arguments(norm: Norm) -> tuple[Tensor, Tensor | None, float, bool]:
    """The weight, bias, eps and whether it is RMSNorm, as the kernels take them."""
    assert norm.eps is not None
    return norm.weight, getattr(norm, "bias", None), norm.eps, isinstance(norm, nn.RMSNorm)


def teach_flop_counters() -> None:
    """Tell any active `FlopCounterMode` of the ops that it does not know. Importing it to do so would load Triton."""
    if torch.compiler.is_compiling() or not dispatch_modes():
        return

    def packed_attention(qkv: Tensor, cu_seqlens: Tensor, *_: Any, **__: Any) -> int:
        return 4 * qkv[0, 0].numel() * int(cu_seqlens.diff().long().square().sum())

    def dense_attention(q: Tensor, k: Tensor, *_: Any, **__: Any) -> int:
        return 4 * q.numel() * k.shape[-2]

    formulas = {
        ("moonvit3d", "attention"): packed_attention,
        ("aten", "_scaled_dot_product_flash_attention_for_cpu"): dense_attention,
        ("onednn", "qlinear_pointwise"): lambda x, *_, out_val, **__: 2 * x.shape[1] * out_val.numel(),
    }
    for mode in dispatch_modes():
        known = getattr(getattr(mode, "counter", None), "flop_registry", {})
        for (library, name), formula in formulas.items():
            known.setdefault(getattr(getattr(torch.ops, library), name, None), formula)
