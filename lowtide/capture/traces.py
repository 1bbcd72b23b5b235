"""Keeps traces on disk, keyed on Dynamo's graph, so that a new process does not trace the backward again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx

from lowtide.cache.environment import environment
from lowtide.cache.keys import UncacheableError, require_versioned
from lowtide.cache.store import Entry, tolerating
from lowtide.capture.stand_ins import scaled
from lowtide.compat.aot import Convention, Prepared
from lowtide.compat.caches import checkpoint_policy_of, is_checkpoint, require_torchs_function
from lowtide.compat.dataless import has_data, is_overriding_kernels
from lowtide.compat.dynamo_graphs import storage_of
from lowtide.compat.guards import Guards
from lowtide.compat.symbolic import SYMBOLIC_NUMBERS, expression_of
from lowtide.graph.ir import leaves
from lowtide.options import Options
from lowtide.origins import origin_of
from lowtide.runtime.joint import Joint


@dataclass(frozen=True)
class Trace:
    joint: Joint
    convention: Convention


def cached_trace(prepared: Prepared, options: Options, trace: Callable[[], Trace]) -> Trace:
    """What `trace()` gave for an equal graph, or else what it gives now."""
    index = Entry.of("trace", lambda: (*_description(prepared, options.executor), options.allows("trace_once")))
    if index.key is None:
        return trace()
    guards = Guards(prepared.fakes, prepared.shape_env)
    variants: list[str] = index.load() or []
    for text in variants:
        with tolerating("trace", "not read"):
            if guards.hold(text) and (found := index.variant(text).load()) and guards.assume(text):
                index.note(hit=True)
                return found
    index.note(hit=False)
    made = trace()
    with tolerating("trace", "not saved"):
        if made.convention.merges_inputs or not guards.are_on_sizes_only():
            raise UncacheableError("it depends on how its inputs overlap, or on what they hold")
        if made.convention.unwraps:
            raise UncacheableError("it returns tensor subclasses")
        index.variant(text := guards.text()).save(Trace(made.joint, made.convention.without_fakes()))
        index.save_first(text, variants)
    return made


def _description(prepared: Prepared, executor: str) -> tuple[Any, ...]:
    if is_overriding_kernels():
        raise UncacheableError("it is traced for another device")
    tensors = [each for each in prepared.inputs if isinstance(each, Tensor)]
    examples = [node.meta.get("example_value") for node in prepared.module.graph.nodes]
    # These include what `device="cuda"` means on this rank.
    devices = [each.device for each in (*tensors, *examples) if isinstance(each, Tensor)]
    modules = [(name, _calls(module, prepared.lifted)) for name, module in prepared.module.named_modules()]
    storages: dict[int, int] = {}
    inputs = [_input(fake, storages) for fake in prepared.fakes]
    # Only with data are the traced ops tried on real kernels.
    return modules, inputs, prepared.frozen, devices, all(map(has_data, tensors)), environment(devices, executor)


def _calls(module: Any, lifted: Sequence[Tensor]) -> list[Any]:
    if not isinstance(module, fx.GraphModule):
        raise UncacheableError(f"it calls a {type(module).__name__}")
    if checkpoint_policy_of(module):
        raise UncacheableError("it has a selective checkpoint")
    numbers = {node: _Node((number,)) for number, node in enumerate(module.graph.nodes)}
    calls = []
    for node in numbers:
        _require_known_meaning(node, module, lifted)
        target = None if node.op == "placeholder" else node.target
        example = node.meta.get("example_value")
        number = expression_of(example) if isinstance(example, SYMBOLIC_NUMBERS) else None
        arguments = fx.node.map_arg((node.args, node.kwargs), numbers.__getitem__)
        calls.append((node.op, target, arguments, number, origin_of(node)))
    return calls


class _Node(tuple[int]):
    """A node's position in its graph, which a key tells apart from a number."""


def _require_known_meaning(node: fx.Node, module: fx.GraphModule, lifted: Sequence[Tensor]) -> None:
    if node.op == "call_function" and not is_checkpoint(node.target):
        if node.target is not scaled:
            require_torchs_function(node)
        for part in leaves((node.target, node.args, node.kwargs)):
            require_versioned(part)
    elif node.op == "call_method" and not isinstance(node.target, str):
        raise UncacheableError(f"it calls {node.target}")
    elif node.op == "get_attr":
        attribute = attrgetter(str(node.target))(module)
        if not isinstance(attribute, fx.GraphModule) and not any(attribute is each for each in lifted):
            raise UncacheableError(f"it holds the object {node.target}")


def _input(fake: Any, storages: dict[int, int]) -> Any:
    """`storages` numbers the inputs' storages, so that the key says which inputs share memory."""
    if isinstance(fake, torch.SymInt) and fake.node.has_hint():
        return expression_of(fake)
    if not isinstance(fake, Tensor):
        return fake
    if has_data(fake) or fake.layout is not torch.strided:  # a plain tensor would have become a fake one
        raise UncacheableError(f"it takes a {fake.layout} {type(fake).__name__}")
    layout = [list(map(expression_of, each)) for each in (fake.shape, fake.stride(), [fake.storage_offset()])]
    storage = storages.setdefault(storage_of(fake), len(storages))
    flags = fake.requires_grad, fake.is_leaf, fake.is_inference(), fake.is_conj(), fake.is_neg()
    return fake.dtype, fake.device, layout, storage, flags, getattr(fake, "grad_dtype", None) if fake.is_leaf else None
