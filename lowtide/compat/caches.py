"""What torch's own caches offer to another: their folder, their switch, and what their keys must hold."""

from __future__ import annotations

import ctypes
import os
import uuid
from functools import cache, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.autograd_cache import check_node_safe
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir
from torch.fx.experimental import _config as shapes_config

from lowtide.compat.devices import autocast_types
from lowtide.compat.schemas import HigherOrderOperator, OpOverload


def inductor_folder() -> Path:
    return Path(cache_dir())


def default_inductor_folder() -> Path:
    return Path(default_cache_dir())


def move_inductor_folder(folder: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def move_headers(folder: Path) -> None:
    """Inductor keeps its precompiled headers in the default folder, wherever the rest is."""
    from torch._inductor import codecache

    codecache._HEADER_DIR = str(folder / "precompiled_headers")
    codecache._HEADER_LOCK_DIR = str(folder / "precompiled_headers" / "locks")


def caches_are_disabled() -> bool:
    return torch.compiler.config.force_disable_caches


def write_atomically(path: Path, data: bytes) -> None:
    """Inductor's `write_atomic` names its temporary file by process id, which ranks on different hosts can share."""
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}")
    try:
        temporary.touch(mode=0o644)
        temporary.write_bytes(data)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def torch_settings() -> tuple[Any, ...]:
    """The build of torch, and the switches that change what a call is traced into or how it is planned."""
    backends, matmul = torch.backends, torch.backends.cuda.matmul
    return (
        (str(torch.__version__), torch.version.git_version, torch.compiler.config.cache_key_tag),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        (torch.autograd.forward_ad._current_level, torch._C._functorch.maybe_current_level()),
        (torch.get_default_dtype(), torch.get_default_device(), autocast_types(), torch.is_autocast_cache_enabled()),
        (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        (torch.get_num_threads(), backends.cpu.get_cpu_capability(), torch._C._get_mkldnn_enabled()),
        (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic),
        (matmul.fp32_precision, matmul.allow_fp16_accumulation),
        (matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction),
        (backends.cuda.flash_sdp_enabled(), backends.cuda.mem_efficient_sdp_enabled()),
        (backends.cuda.cudnn_sdp_enabled(), backends.cuda.math_sdp_enabled()),
        (backends.cuda.fp16_bf16_reduction_math_sdp_allowed(), torch._C._get_sdp_priority_order()),
        (backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        (functorch_config.save_config_portable(), shapes_config.save_config_portable()),  # type: ignore[attr-defined]
    )


def require_torchs_function(node: fx.Node) -> None:
    """Raise unless AOTAutograd's own cache trusts the function that `node` calls."""
    check_node_safe(node)


def is_checkpoint(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) and target.name() == "tag_activation_checkpoint"


def checkpoint_policy_of(module: fx.GraphModule) -> Any:
    """The user's Python that says what to save, if this is the body of a selective checkpoint."""
    return module.meta.get("_checkpoint_context_fn")


@cache
def operator_text(target: Any) -> str:
    if isinstance(target, OpOverload):
        return f"{target._schema} {sorted(map(str, target.tags))}"
    return target.name() if isinstance(target, HigherOrderOperator) else target._qualified_op_name


def operator_path(target: OpOverload | HigherOrderOperator) -> tuple[str, ...]:
    if isinstance(target, HigherOrderOperator):
        return target.namespace, target.name()
    return target.namespace, target.overloadpacket.__name__, target._overloadname


def operator_named(path: tuple[str, ...]) -> Any:
    if path[0] == "inductor":
        from torch._inductor import inductor_prims  # noqa: F401  (it defines them)
    return reduce(getattr, path, torch.ops)


def bytes_of(tensor: Tensor) -> bytes:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes) if dense.nbytes else b""
