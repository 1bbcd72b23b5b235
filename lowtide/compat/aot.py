"""AOTAutograd's first half: the functional joint graph, and the wrappers that restore mutations and aliasing.

Its second half, which partitions the graph and builds the autograd function, is what lowtide replaces.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo import compiled_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch._aot_autograd import graph_capture_wrappers
from torch._functorch._aot_autograd.graph_compile import aot_stage1_graph_capture
from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchSubclassWrapper, RuntimeWrapper, post_compile
from torch._functorch._aot_autograd.schemas import OutputType, TensorAlias
from torch._functorch.aot_autograd import create_aot_state, prepare_aot_module_simplified
from torch._library.simple_registry import singleton
from torch._ops import OpOverloadPacket
from torch.fx.node import _side_effectful_functions
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lowtide.compat.inductor import inductor_settings
from lowtide.compat.schemas import OpOverload, traits_of
from lowtide.compat.unwrapping import Plain, Unwrapped, noting_traced_parts

# Dynamo steers itself with these, so they must reach it.
DYNAMO_SIGNALS = (RestartAnalysis,)

_PREPARE: dict[str, Any] = {"ignore_shape_env": False, "flatten": False}
if "boxed_forward_device_index" in inspect.signature(prepare_aot_module_simplified).parameters:  # torch 2.11
    _PREPARE["boxed_forward_device_index"] = None

_OWN_TENSOR = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)


@dataclass(frozen=True)
class Returns:
    """What the forward returns: mutated inputs, then the user's outputs, then bases that outputs are views of."""

    count: int
    with_tangent: tuple[int, ...]  # in the order of the joint graph's tangent inputs
    aliases: frozenset[int]  # rebuilt outside the autograd function, from what they are views of
    non_differentiable: frozenset[int]
    users: range

    def wrap(self, index: int, value: Any) -> Any:
        return TensorAlias(value) if index in self.aliases else value


@dataclass(frozen=True)
class Convention:
    """How the joint graph's inputs and returns relate to those of Dynamo's graph."""

    needs_autograd: bool
    _metadata: Any
    _wrappers: list[Any]
    parts: Plain

    @property
    def unwraps(self) -> bool:
        return isinstance(self.parts, Unwrapped)

    @property
    def graph_returns(self) -> Returns | None:
        """In terms of the joint graph, which has no subclasses. None if it needs no backward."""
        return self.parts.of_graph(self.returns) if self.needs_autograd else None

    @cached_property
    def returns(self) -> Returns:
        return _returns(self._metadata)

    @cached_property
    def written(self) -> frozenset[int]:
        """The positions of the inputs that the graph changes."""
        inputs = enumerate(self._metadata.input_info)
        return frozenset(at for at, info in inputs if info.mutates_data or info.mutates_metadata)

    @property
    def writes_inputs(self) -> bool:
        return bool(self.written)

    def results(self, args: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The tensors that the caller has for each of `returns`, once Dynamo's graph has given `outputs`."""
        pairs = zip(self._metadata.output_info, outputs, strict=True)
        first_views = [x for info, x in pairs if info.output_type is OutputType.alias_of_intermediate_save_as_output]
        mutated = [args[index] for index in self._metadata.mutated_inp_runtime_indices]
        return [*mutated, *outputs, *(view._base for view in first_views)]

    @property
    def merges_inputs(self) -> bool:
        """Whether the joint graph takes one tensor for several that overlap."""
        return any(wrapper.needs_post_compile for wrapper in self._wrappers)

    def without_fakes(self) -> Convention:
        """An equal one that can be pickled."""
        metadata = copy.copy(self._metadata)
        metadata.output_info = list(metadata.output_info)
        metadata.make_runtime_safe()
        return replace(self, _metadata=metadata)


@dataclass
class Traced:
    module: fx.GraphModule
    convention: Convention
    fake_mode: Any
    obstacle: str | None


class Prepared:
    """Dynamo's graph with fake inputs, ready to be traced. `lifted` are the tensors that the graph itself holds."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self.module, self.inputs = module, inputs
        prepared: Any = prepare_aot_module_simplified(module, inputs, None, {}, True, **_PREPARE)
        self._function, self.lifted, _, _, self.fakes, self._descriptions, self._config = prepared[:7]
        self.fake_mode, self.shape_env = prepared[7:9]

    @property
    def frozen(self) -> list[int]:
        """The positions of the parameters and buffers that need no gradient."""
        static = self._config.static_input_indices or ()
        return [at for at in static if isinstance(self.fakes[at], Tensor) and not self.fakes[at].requires_grad]

    @contextmanager
    def traced_jointly(self, decompositions: Mapping[Any, Any]) -> Iterator[Traced]:
        function, fakes, mode = self._function, self.fakes, self.fake_mode
        config = replace(self._config, decompositions=dict(decompositions))
        with ExitStack() as stack:
            stack.enter_context(inductor_settings())  # or dead code elimination drops unused draws
            stack.enter_context(_keeping_checks(self.module))
            stack.enter_context(_without_tokens())
            stack.enter_context(compiled_autograd._disable())
            if any(map(is_traceable_wrapper_subclass, fakes)):
                # DTensor caches sizes from an earlier trace. Traced lazily, such a size comes to be defined by itself.
                stack.enter_context(mock.patch.object(graph_capture_wrappers, "maybe_enable_thunkify", nullcontext))
            state = create_aot_state(stack, function, fakes, self._descriptions, config, mode, self.shape_env)
            with noting_traced_parts() as layouts:
                captured = aot_stage1_graph_capture(state, function)
            metadata = state.fw_metadata
            _mend_detached_twins(metadata)
            obstacle, parts = None, Plain()
            if any(isinstance(each, Tensor) and each.is_nested for each in self.inputs):
                obstacle = "the graph takes nested tensors"
            elif metadata.tokens or getattr(metadata, "num_backward_tokens", None):
                obstacle = "the graph has ops with ordered side effects"
            elif any(isinstance(fake, torch.fx.experimental._backward_state.BackwardState) for fake in fakes):
                obstacle = "the graph has hooks for compiled autograd"
            elif metadata.is_rng_op_functionalized:
                obstacle = "random ops are functionalized"
            elif captured.maybe_subclass_meta and _returns_views_of_subclasses(metadata):
                obstacle = "the graph returns a tensor subclass that is a view of an input or of another output"
            elif subclasses := captured.maybe_subclass_meta:
                metadata.subclass_fw_graph_out_meta = layouts[0]
                metadata.make_runtime_safe()
                parts = Unwrapped(captured.graph_module, metadata, subclasses.grad_input_metas)
            convention = Convention(state.needs_autograd, metadata, captured.wrappers, parts)
            yield Traced(captured.graph_module, convention, mode, obstacle)

    def unwrapper(self, convention: Convention) -> Callable[[Sequence[Any]], list[Any]]:
        """From the caller's inputs to the graph's. It also waits for those that a collective is still filling."""
        metadata = copy.copy(convention._metadata)
        metadata.subclass_fw_graph_out_meta = []
        subclasses: Any = convention.parts if convention.unwraps else None  # only asked whether it is None
        wrapper = AOTDispatchSubclassWrapper(False, None, subclasses, num_fw_outs_saved_for_bw=1)
        unwrap = wrapper.post_compile(lambda inputs: [inputs], self._config, runtime_metadata=metadata)
        return lambda args: unwrap(list(args))[0]

    def wrap(
        self, convention: Convention, run: Callable[[list[Any]], Sequence[Any]], detached: list[int]
    ) -> Callable[..., Any]:
        """A callable for Dynamo, from `run`, which takes the graph's inputs in a list and gives the returns."""

        def boxed(args: list[Any]) -> list[Any]:
            return list(run(args))

        boxed._boxed_call = True  # type: ignore[attr-defined]
        config, metadata, lifted = self._config, convention._metadata, self.lifted
        wrapper = RuntimeWrapper(
            # A frozen weight needs no detaching, and stays a `Parameter`.
            indices_of_inps_to_detach=[at for at in detached if metadata.input_info[at].requires_grad],
            trace_joint=convention.needs_autograd,
            disable_amp=torch._C._is_any_autocast_enabled(),
        )
        inner = wrapper.post_compile(boxed, config, runtime_metadata=metadata)
        outer, _ = post_compile(convention._wrappers, inner, config, runtime_metadata=metadata)
        return torch.compiler.disable(lambda *args: outer([*lifted, *args]))


@contextmanager
def _keeping_checks(module: fx.GraphModule) -> Iterator[None]:
    """Dead code elimination drops an op whose results are unused, even one that is there to raise."""
    checks = {getattr(torch.ops.aten, name).default for name in ("_assert_async", "_linalg_check_errors", "_print")}
    for target in {node.target for node in module.graph.nodes if node.op == "call_function"}:
        overloads = [getattr(target, name) for name in target] if isinstance(target, OpOverloadPacket) else [target]
        checks.update(op for op in overloads if isinstance(op, OpOverload) and traits_of(op).ordered)
    checks -= _side_effectful_functions
    _side_effectful_functions.update(checks)
    try:
        yield
    finally:
        _side_effectful_functions.difference_update(checks)


@contextmanager
def _without_tokens() -> Iterator[None]:
    """torch orders these effects by passing tokens along. lowtide's graph keeps their order by itself."""
    effects = [singleton.find(name).effect for name in ("aten::_linalg_check_errors", "aten::_print")]
    with ExitStack() as stack:
        for effect in effects:
            stack.enter_context(mock.patch.object(effect, "_effect", None))
        yield


def _mend_detached_twins(metadata: Any) -> None:
    """For `return view, view.detach()`, torch makes the second from the first, by taking the same views again."""
    for info in metadata.output_info:
        is_twin = info.output_type is OutputType.alias_of_intermediate_base_is_user_output and not info.requires_grad
        if is_twin and info.view_meta_sequence:
            info.view_meta_sequence.sequence = []


def _returns_views_of_subclasses(metadata: Any) -> bool:
    """torch would take such a view again with `as_strided`, which few subclasses have."""
    views = (metadata.output_info[index] for index in metadata.aliased_out_indices)
    return any(x.output_type is not OutputType.is_input and hasattr(x.raw_type, "__tensor_flatten__") for x in views)


def _returns(metadata: Any) -> Returns:
    mutated = [metadata.input_info[index] for index in metadata.mutated_inp_runtime_indices]
    users = range(len(mutated), len(mutated) + len(metadata.output_info))
    outputs = dict(zip(users, metadata.output_info, strict=True))
    count = users.stop + metadata.num_intermediate_bases
    with_tangent = [
        *(index for index, info in enumerate(mutated) if info.mutates_data and info.requires_grad),
        *(index for index, info in outputs.items() if _has_tangent(info)),
        *range(users.stop, count),
    ]
    aliases = [
        *(index for index, info in enumerate(mutated) if info.mutates_metadata and not info.mutates_data),
        *(users.start + index for index in metadata.aliased_out_indices),
    ]
    constant = [index for index, info in enumerate([*mutated, *metadata.output_info]) if not info.requires_grad]
    return Returns(count, tuple(with_tangent), frozenset(aliases), frozenset(constant), users)


def _has_tangent(info: Any) -> bool:
    differentiable = getattr(info, "requires_grad_for_backward", info.requires_grad)
    return info.output_type in _OWN_TENSOR and issubclass(info.raw_type, Tensor) and differentiable


def with_lifted(module: fx.GraphModule, tensors: Sequence[Tensor]) -> Any:
    """A context in which the module holds `tensors` in place of those that `Prepared` lifts from it."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return _reparametrize_module(module, {name: tensor for (name, _), tensor in zip(named, tensors, strict=True)})


def flatten_list_inputs(module: fx.GraphModule, inputs: Sequence[Any], compiler: Callable[..., Any]) -> Any:
    from torch._dynamo.utils import flatten_graph_inputs

    return flatten_graph_inputs(module, inputs, compiler)


def stock_inductor(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches={"fallback_random": True})
