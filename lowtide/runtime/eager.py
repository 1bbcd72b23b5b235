"""A captured graph as eager would run it, op by op, and the memory that it then needs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from lowtide.compat.aot import with_lifted
from lowtide.compat.caches import is_checkpoint
from lowtide.compat.dataless import in_new_fake_mode
from lowtide.compat.dispatch import TorchDispatchMode, tree_leaves
from lowtide.compat.dynamo_graphs import ENTER_AUTOCAST, EXIT_AUTOCAST, has_transform, replacing_nodes
from lowtide.compat.functions import is_custom_function
from lowtide.compat.symbolic import expression_of, undisturbed
from lowtide.graph.ops import info_of
from lowtide.graph.sizes import Sizes, concrete, evaluate
from lowtide.runtime.storages import storage_of
from lowtide.target.scratch import scratch_of_call

# For some nodes, a function that gives what later nodes read in place of the result.
Changes = Mapping[fx.Node, Callable[[Any], Any]]


class EagerNeed(NamedTuple):
    """Bytes above the inputs: forward's peak, what is left after it, backward's peak, and what is left after that."""

    forward: int
    saved: int
    backward: int
    gradients: int


class InEager:
    """Make it under the modes that Dynamo's graph was captured in. `lifted` are the tensors that the graph holds."""

    def __init__(self, module: fx.GraphModule, lifted: Sequence[Tensor] = ()) -> None:
        self.module, self.lifted, self._grad_is_enabled = module, lifted, torch.is_grad_enabled()
        examples = (node.meta.get("example_value") for node in module.graph.nodes)
        kinds = filter(torch.amp.is_autocast_available, {x.device.type for x in examples if isinstance(x, Tensor)})
        self._casts = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]

    def run(self, inputs: Sequence[Any], changes: Changes | None = None, *, has_data: bool = True) -> list[Any]:
        with self._in_its_modes():
            return list(_AsWritten(self.module, changes or {}, has_data).run(*inputs, enable_io_processing=False))

    def run_with_lifted(self, args: Sequence[Any], changes: Changes) -> list[Any]:
        """`args` begin with tensors that stand in for the lifted ones."""
        with with_lifted(self.module, args[: len(self.lifted)]):
            return self.run(args[len(self.lifted) :], changes)

    def run_nodes(
        self,
        nodes: Sequence[fx.Node],
        args: Sequence[Any],
        wanted: Sequence[fx.Node],
        given: Mapping[fx.Node, Any],
        changes: Changes,
        before: Callable[[fx.Node], None],
        written: Collection[int],
    ) -> list[Any]:
        """The same for only these `nodes`. They read the `given` values, and copies of the `written` arguments."""
        interpreter = _AsWritten(self.module, changes, True, garbage_collect_values=False)
        last_readers = {source: node for node in nodes for source in (*node.all_input_nodes, node)}
        inputs = enumerate(self.module.graph.find_nodes(op="placeholder"), len(self.lifted))
        values = {
            x: args[at].clone() if at in written else args[at] for at, x in inputs if x in last_readers or x in wanted
        }
        interpreter.env = values = values | dict(given)
        with with_lifted(self.module, args[: len(self.lifted)]), self._in_its_modes(), interpreter.closing_casts():
            for node in nodes:
                before(node)
                values[node] = interpreter.run_node(node)
                for source in (*node.all_input_nodes, node):
                    if last_readers[source] is node and source not in wanted:
                        del values[source]
        return [values[node] for node in wanted]

    @contextmanager
    def _in_its_modes(self) -> Iterator[None]:
        with torch.set_grad_enabled(self._grad_is_enabled), ExitStack() as stack:
            for cast in self._casts:
                stack.enter_context(torch.autocast(*cast))
            yield

    def need(self, sizes: Sizes) -> EagerNeed | None:
        """It runs on fake tensors, whose bytes are counted. None if it cannot run without data."""
        if has_transform(self.module):  # transforms are switched off while lowtide plans
            return None
        examples = [node.meta.get("example_value") for node in self.module.graph.find_nodes(op="placeholder")]
        try:
            with undisturbed(), in_new_fake_mode(), torch.autograd.set_multithreading_enabled(False):
                return _counted(self, [_like(example, sizes) for example in examples])
        except Exception:
            return None


def op_by_op(module: fx.GraphModule) -> Callable[..., Any]:
    """It runs under the caller's modes. In the module's own `forward`, a repeated checkpoint draws other numbers."""
    return partial(_run_body, module, True)


def _counted(graph: InEager, inputs: list[Any]) -> EagerNeed:
    with Counting(inputs) as bytes_:
        outputs = graph.run(inputs, dict.fromkeys(replacing_nodes(graph.module), bytes_.replacing), has_data=False)
        forward, saved = bytes_.peak, bytes_.live
        trained = [each for each in outputs if isinstance(each, Tensor) and each.grad_fn]
        if not (losses := [each for each in trained if each.numel() == 1] or trained):
            return EagerNeed(forward, 0, 0, 0)
        bytes_.peak = saved
        torch.autograd.backward(losses, [torch.empty_like(loss) for loss in losses])
        del outputs, trained, losses
        return EagerNeed(forward, saved, bytes_.peak, bytes_.live)


def _like(example: Any, sizes: Sizes) -> Any:
    if not isinstance(example, Tensor):
        return evaluate(expression_of(example), sizes) if isinstance(example, torch.SymInt) else example
    shape, stride = (concrete(tuple(map(expression_of, each)), sizes) for each in (example.shape, example.stride()))
    tensor = torch.empty_strided(shape, stride, dtype=example.dtype, device=example.device)
    return tensor.requires_grad_(example.requires_grad)


class _AsWritten(fx.Interpreter):
    """It turns what Dynamo made of checkpoints and of custom functions back into those."""

    def __init__(self, module: fx.GraphModule, changes: Changes, has_data: bool, **options: Any) -> None:
        super().__init__(module, **options)
        self.changes, self.has_data, self.extra_traceback = changes, has_data, False
        self._open_casts: list[Any] = []

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with self.closing_casts():
            return super().run(*args, **kwargs)

    @contextmanager
    def closing_casts(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for cast in reversed(self._open_casts):  # an open one would keep its casts of the weights for ever
                EXIT_AUTOCAST(cast)
            raise

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        result = self.changes[node](result) if node in self.changes else result
        return result if node.users or node.op == "output" else None  # the interpreter frees a value only after a use

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if is_checkpoint(target):
            body = partial(_run_body, args[0], self.has_data)
            return checkpoint(body, *args[1:], use_reentrant=False, preserve_rng_state=self.has_data)
        if is_custom_function(target):
            return _Custom.apply(*args[:2], kwargs, *args[2:])
        result = super().call_function(target, args, kwargs)
        if target is ENTER_AUTOCAST:
            self._open_casts.append(result)
        elif target is EXIT_AUTOCAST:
            self._open_casts.remove(args[0])
        return result


def _run_body(module: fx.GraphModule, has_data: bool, *args: Any) -> Any:
    return _AsWritten(module, {}, has_data).run(*args, enable_io_processing=False)


class _Custom(torch.autograd.Function):
    """torch's own way to run these graphs keeps the saved tensors in a reference cycle."""

    @staticmethod
    def forward(ctx: Any, forward: fx.GraphModule, backward: fx.GraphModule, marks: Any, *args: Any) -> Any:
        outputs, saved = forward(*args)
        is_checked = [at in marks["saved_for_backward_idx"] for at in range(len(saved))]
        ctx.save_for_backward(*(x if checked else None for x, checked in zip(saved, is_checked, strict=True)))
        ctx.graph, ctx.others = backward, {at: x for at, x in enumerate(saved) if not is_checked[at]}
        ctx.mark_dirty(*(outputs[at] for at in marks.get("dirty_idx", ())))
        ctx.mark_non_differentiable(*(outputs[at] for at in marks["non_differentiable_idx"]))
        return outputs

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        saved = [ctx.others.get(at, tensor) for at, tensor in enumerate(ctx.saved_tensors)]
        return None, None, None, *ctx.graph(*tangents, *saved)


class Counting(TorchDispatchMode):
    """Counts the `live` bytes of the tensors that calls make, and their `peak`, above those of `inputs`."""

    supports_higher_order_operators = True

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._known = weakref.WeakSet(storage_of(each) for each in inputs if isinstance(each, Tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **kwargs or {})
        tensors = [each for each in tree_leaves(results) if isinstance(each, Tensor)]
        for storage in map(storage_of, tensors):
            if storage not in self._known:
                self._known.add(storage)
                self._add(nbytes := int(storage.nbytes()))
                weakref.finalize(storage, self._add, -nbytes)
        if tensors and (func.namespace == "aten" or callable(info_of(func).scratch)):
            scratch = scratch_of_call(tensors[0].device, func, args, kwargs or {}, results)
            self.peak = max(self.peak, self.live + scratch)
        return results

    def replacing(self, result: Any) -> Any:
        """The code now frees a tensor of that size, such as an optimizer's old state."""
        self.live -= result.nbytes
        return result

    def _add(self, nbytes: int) -> None:
        self.live += nbytes
        self.peak = max(self.peak, self.live)
