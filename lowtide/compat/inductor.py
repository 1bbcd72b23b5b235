"""Inductor's decompositions, its passes on a joint graph, and its compiler for one straight graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import dynamo_timed, get_metrics_context
from torch._guards import CompileContext, TracingContext, compile_context

from lowtide.compat.booleans import storing_masks_as_bytes
from lowtide.compat.cascades import summing_in_cascades
from lowtide.compat.kernel_files import rebuilding_damaged_files
from lowtide.compat.scalars import store_slow_scalars
from lowtide.compat.symbolic import Scope, undisturbed
from lowtide.compat.threads import wrapped_in_this_thread
from lowtide.compat.warming import wait_for_warm_up

_SETTINGS = {
    "fallback_random": True,  # eager's random numbers
    "triton.cudagraphs": False,  # a CUDA graph holds its memory for good
    "layout_optimization": False,  # tensors that cross segments keep their strides
}


class Inlining(NamedTuple):
    """Up to these, Inductor computes a value again at each use. Beyond them it gives the value a buffer."""

    reads_if_shared: int
    reads: int
    ops: int

    def settings(self) -> dict[str, int]:
        names = "realize_reads_threshold", "realize_acc_reads_threshold", "realize_opcount_threshold"
        return dict(zip(names, self, strict=True))


USUAL_INLINING = Inlining(4, 8, 30)


class Receipt(NamedTuple):
    """Finds one compiled graph in Inductor's cache."""

    key: str
    guards: str | None


@contextmanager
def inductor_settings(**more: Any) -> Iterator[None]:
    from torch._inductor import config

    with config.patch(_SETTINGS | more):
        yield


def stock_activation_budget(ratio: float) -> Any:
    """A context in which `torch.compile` saves this share of the activations that it otherwise would."""
    from torch._functorch import config

    return config.patch(activation_memory_budget=ratio)


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._inductor import lowering  # noqa: F401  (max pooling's decomposition uses it without importing it)
    from torch._inductor.decomposition import select_decomp_table

    with inductor_settings():
        return dict(select_decomp_table())


def run_joint_passes(module: fx.GraphModule, mode: Any, *, patterns: bool) -> fx.GraphModule:
    """Constant folding, and with `patterns` such fusions as hand-written attention into one kernel."""
    from torch._inductor import config
    from torch._inductor.compile_fx import _recursive_joint_graph_passes
    from torch._inductor.virtualized import V

    chunker = {"auto_chunker.enable": False} if hasattr(config, "auto_chunker") else {}
    with inductor_settings(pattern_matcher=patterns, shape_padding=False, **chunker), V.set_fake_mode(mode):
        return _recursive_joint_graph_passes(module)


@cache
def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def compile_kernels(
    module: fx.GraphModule, inputs: Sequence[Any], scope: Scope, donated: Sequence[int], inlining: Inlining
) -> Callable[[list[Any]], Sequence[Any]]:
    """The result empties the list that it is given, and may overwrite the `donated` inputs.

    Its C++ may still be compiling, beside that of other segments: call `finish_compiling` before it first runs.
    """
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.virtualized import V

    for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
        # Inductor's cache is keyed on the graph, which would not otherwise tell what is donated.
        node.target = node.name = f"{'donated' if index in donated else 'input'}_{index}"
    module.graph.set_codegen(fx.graph.CodeGen())
    output: Any = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # they keep their traced strides
    on_cpu = all(x.is_cpu for x in inputs if isinstance(x, Tensor))
    if not on_cpu:
        store_slow_scalars(module)
    module.recompile()
    with (
        # On a CPU the late patterns only fold sums of products into `addmm`, which rounds more than eager does.
        inductor_settings(pattern_matcher=not on_cpu),
        inductor_settings(**inlining.settings() if inlining != USUAL_INLINING else {}),
        _building(scope) as context,
        V.set_fake_mode(scope.mode),
        enable_python_dispatcher(),
        summing_in_cascades(),
        storing_masks_as_bytes(),
    ):
        metadata: Any = SimpleNamespace(bw_donated_idxs=list(donated), static_input_indices=[])
        context.fw_metadata = metadata
        # Tuning a Triton kernel copies what it overwrites. Only in a backward does a copy too large go to the host.
        return compile_fx_inner(module, inputs, is_backward=bool(donated) or not on_cpu)


def receipt_for(generated: Any) -> Receipt | None:
    """None if Inductor has not cached the code."""
    key = getattr(generated, "_fx_graph_cache_key", None)
    return Receipt(key, generated.guards_expr) if key else None


def load_kernels(receipt: Receipt, scope: Scope) -> Callable[[list[Any]], Sequence[Any]] | None:
    """What `compile_kernels` gave, if Inductor's cache still has it. The caller vouches for its guards."""
    from torch._inductor.codecache import FxGraphCache
    from torch._inductor.output_code import CompiledFxGraphConstants
    from torch._inductor.utils import BoxedBool

    constants = CompiledFxGraphConstants()
    with inductor_settings(), _building(scope), dynamo_timed("lowtide.load_kernels", log_pt2_compile_event=True):
        generated, _ = FxGraphCache.load_with_key(
            receipt.key, [], [], True, None, False, constants, lambda guards, _: guards == receipt.guards
        )
        if generated is None or generated.guards_expr != receipt.guards:
            return None
        generated.post_compile([], constants, {"cudagraphs": BoxedBool(False), "is_backward": False})
        return generated


def inductor_fingerprint() -> str | None:
    """Inductor's key for an empty graph, which covers torch's source, the system and Inductor's settings.

    None if Inductor would cache nothing, as with a custom pass that has no identifier.
    """
    from torch._inductor import config
    from torch._inductor.codecache import FxGraphCache

    if not config.fx_graph_cache:
        return None
    with undisturbed(), rebuilding_damaged_files(), (scope := Scope({})).as_tracing_context():
        tensor = scope.tensor((), (), torch.float32, torch.device("cpu"))
        found, _ = FxGraphCache.prepare_key(_empty_module(), [tensor], {}, [], False)
    return found[0] if found else None


@cache
def _empty_module() -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(())
    return fx.GraphModule({}, graph)


@contextmanager
def _building(scope: Scope) -> Iterator[TracingContext]:
    from torch._inductor.async_compile import AsyncCompile

    wait_for_warm_up()
    with (
        scope.as_tracing_context() as context,
        compile_context(CompileContext(None)),
        get_metrics_context(),
        rebuilding_damaged_files(),
        wrapped_in_this_thread(AsyncCompile, "wait", _wait_only_for_gpus),
    ):
        yield context


def finish_compiling(generated: Any) -> None:
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile().wait(names_of(generated))


def caller_of(generated: Any) -> Callable[[list[Any]], Sequence[Any]]:
    """Inductor's own call also closes its books on tuning, which only the first run needs."""
    run = None

    def call(inputs: list[Any]) -> Sequence[Any]:
        nonlocal run
        if run is not None:
            return run(inputs)
        results = generated(inputs)
        run = generated.current_callable
        return results

    return call


def names_of(generated: Any) -> dict[str, Any]:
    """The globals of the wrapper that calls the kernels."""
    call = generated.current_callable
    while call and "empty_strided_cpu" not in call.__globals__:  # on a GPU, a check of alignment wraps it
        call = inspect.getclosurevars(call).nonlocals.get("model")
    return call.__globals__ if call else {}


def _wait_only_for_gpus(wait: Callable[..., None], compiler: Any, scope: dict[str, Any]) -> None:
    """Inductor's cache stores a GPU's kernels with the graph, so it needs them finished. C++ can go on compiling."""
    if any(name.startswith(("triton", "mps")) for name in scope):
        wait(compiler, scope)
