"""Scripted, traced and loaded TorchScript modules.

Dynamo cannot see into them, so `forward` is traced to ATen calls and the trace is compiled. A trace is keyed on
everything that TorchScript can branch on short of a tensor's values. Those that it read are checked before each call.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from lowtide.capture.dynamo import compile_callable
from lowtide.capture.fallbacks import fall_back
from lowtide.capture.overrides import is_running_eagerly
from lowtide.capture.record_calls import UntraceableError, record_calls
from lowtide.capture.script_paths import ALWAYS, Answers, Check
from lowtide.compat import torchscript
from lowtide.compat.devices import autocast_types
from lowtide.compat.dispatch import tree_flatten, tree_leaves, tree_unflatten
from lowtide.compat.dynamo_graphs import storage_of
from lowtide.errors import LowtideError, LowtideWarning, survive
from lowtide.options import Options
from lowtide.remarks import Refusal

MOST_TRACES = 32
# A float that is read from a tensor may be a constant. One that has had this many values is not.
_MOST_FLOATS = 2

_UNSEEN_BY_A_TRACE = {
    "prim::PythonOp": "it calls back into Python",
    "prim::Print": "it prints",
    "prim::tolist": "it reads a tensor's values into a list",
    "prim::fork": "it forks",
    "prim::grad": "it reads a tensor's .grad",
    "aten::grad": "it calls autograd.grad",
    "aten::backward": "it calls backward",
    "aten::manual_seed": "it seeds the random generator",
}
_PLAIN = (bool, int, float, complex, str, torch.device, torch.dtype, type(None))


def compile_script_module(module: ScriptModule | CompiledScriptModule, options: Options) -> nn.Module:
    script = module.script if isinstance(module, CompiledScriptModule) else module
    if not hasattr(script, "forward"):
        raise TypeError("this TorchScript module has no forward method to compile")
    return CompiledScriptModule(script, options)


class CompiledScriptModule(nn.Module):
    """Shares its parameters, buffers, submodules and attributes with `script`, and has its other methods."""

    script: ScriptModule
    _traces: _Traces

    def __init__(self, script: ScriptModule, options: Options) -> None:
        super().__init__()
        vars(self).update(script=script, _traces=_Traces(script, options))
        del vars(self)["training"]
        torchscript.share_members(self, script)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._traces.call(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["script"], name) if "script" in vars(self) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) and hasattr(self.script, name):
            setattr(self.script, name, value)
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledScriptModule:
        return CompiledScriptModule(copy.deepcopy(self.script, memo), self._traces.options)


@dataclass(frozen=True)
class _Trace:
    run: Callable[..., list[Tensor]]
    output: tuple[list[Any], Any]  # leaves, with `Tensor` in the place of each tensor, and their structure

    def __call__(self, tensors: list[Tensor]) -> Any:
        with _without_autocast():
            results = iter(self.run(*tensors))
        leaves, structure = self.output
        return tree_unflatten([next(results) if leaf is Tensor else leaf for leaf in leaves], structure)


@contextmanager
def _without_autocast() -> Iterator[None]:
    """Its casts are in the trace."""
    with ExitStack() as stack:
        for device_type in autocast_types():
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@dataclass(frozen=True, eq=False)
class _Path:
    """One way through the script, and what becomes of the calls that take it."""

    check: Check
    outcome: _Trace | Refusal | Exception


class _Traces:
    def __init__(self, script: ScriptModule, options: Options) -> None:
        self.script, self.options = script, options
        self.attributes = torchscript.attributes(script)
        self.known: dict[Hashable, list[_Path]] = {}  # the path that was last taken comes first

    @torch.compiler.disable
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_running_eagerly() and not torchscript.has_hooks(self.script):
            return self._interpret(args, kwargs)
        call = _Call((args, kwargs, [attribute.get() for attribute in self.attributes]))
        trace = self._outcome_of(call)
        if isinstance(trace, Refusal):
            fall_back(trace, self.options)
            return self.script(*args, **kwargs)
        if isinstance(trace, Exception):
            result = self.script(*args, **kwargs)  # if the fault is the module's, this raises it in its own words
            reason = survive(trace, "tracing a script", "It runs unrewritten", strict=self.options.strict)
            fall_back(self._refusal(reason), self.options, has_warned=True)
            return result
        return trace(call.tensors)

    def _outcome_of(self, call: _Call) -> _Trace | Refusal | Exception:
        if torchscript.has_hooks(self.script):
            return self._refusal("it has hooks", "register them on what apply_passes returned")
        paths, answers, value = self.known.get(call.key, []), Answers(), None
        untried = paths
        while untried := _starting_with(answers, untried):
            path, *untried = untried
            try:
                with _without_autocast():
                    departure = path.check.departure(call.tensors)
            except (LowtideError, LowtideWarning):
                raise
            except Exception as error:
                return error
            if departure is None:
                self.known[call.key] = [path, *(each for each in paths if each is not path)]
                return path.outcome
            index, value = departure
            answers = *path.check.answers[:index], repr(value)
        if sum(map(len, self.known.values())) >= MOST_TRACES:
            reason = f"it was traced for {MOST_TRACES} other shapes, paths or values of numbers"
            return self._refusal(reason, "pad inputs to a few sizes, and pass numbers that vary as tensors")
        siblings = _starting_with(answers[:-1], paths) if isinstance(value, float) else []
        is_unsteady = len({each.check.answers[: len(answers)] for each in siblings}) >= _MOST_FLOATS
        try:
            path = self._trace(call, len(answers) - 1 if is_unsteady else None)
        except Exception as error:
            path = _Path(ALWAYS, self._why_not(error))
        self.known[call.key] = [path, *(each for each in paths if not (is_unsteady and each in siblings))]
        return path.outcome

    def _trace(self, call: _Call, unsteady: int | None) -> _Path:
        for kind in torchscript.node_kinds(self.script) & _UNSEEN_BY_A_TRACE.keys():
            raise UntraceableError(_UNSEEN_BY_A_TRACE[kind])
        for leaf in call.leaves:
            if not isinstance(leaf, _PLAIN) and not (isinstance(leaf, Tensor) and leaf.layout == torch.strided):
                raise UntraceableError(f"it takes or holds a {_describe(leaf)}, which may change unseen")
        output: list[Any] = []

        def forward(fakes: list[Tensor]) -> list[Tensor]:
            leaves, structure = tree_flatten(self._run_on(*call.with_tensors(fakes)))
            for leaf in leaves:
                if not isinstance(leaf, (Tensor, *_PLAIN)):
                    raise UntraceableError(f"it returns a {_describe(leaf)}")
            output.extend(([Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure))
            return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        recorded = record_calls(forward, call.tensors, unsteady)
        check, graph = recorded.check, recorded.outcome
        if check.reads_weights:  # it runs a part of the model, perhaps with the logits
            check = replace(check, run=compile_callable(check.run, self.options))
        if isinstance(graph, Exception):
            return _Path(check, self._why_not(graph))
        return _Path(check, _Trace(compile_callable(graph.forward, self.options), (output[0], output[1])))

    def _why_not(self, error: Exception) -> Refusal | Exception:
        if not isinstance(error, UntraceableError):
            return RuntimeError(str(error).strip().rpartition("\n")[2])  # the interpreter's traceback comes first
        hint = "apply passes to the Python module, where only that part is left out"
        return self._refusal(str(error), hint, _source(error.__cause__))

    def _refusal(self, reason: str, hint: str = "", source: str = "") -> Refusal:
        """It names the module, so that each gets its own warning."""
        return Refusal(
            "torchscript", f"the script {self.script.original_name} runs unrewritten, since {reason}", source, hint
        )

    def _run_on(self, args: tuple[Any, ...], kwargs: dict[str, Any], values: list[Any]) -> Any:
        """`forward`, with `values` in the place of the attributes for as long as it runs."""
        with ExitStack() as stack:
            for attribute, value in zip(self.attributes, values, strict=True):
                stack.callback(attribute.set, attribute.get())
                attribute.set(value)
            result = self._interpret(args, kwargs)
            for attribute, value in zip(self.attributes, values, strict=True):
                if _identities(attribute.get()) != _identities(value):
                    raise UntraceableError(f"it assigns to the attribute {attribute.path}")
        return result

    def _interpret(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run `forward` unoptimised. After a few calls TorchScript would swap in ops that draw other numbers."""
        rest = self.script.forward.schema.arguments[1 + len(args) :]  # type: ignore[attr-defined]
        values = {each.name: each.default_value for each in rest if each.has_default_value()} | kwargs
        if values.keys() != {each.name for each in rest}:
            raise TypeError("the arguments do not match forward's")
        with torch.jit.optimized_execution(False):
            return torchscript.unwarmed_forward(self.script)(*args, *(values[each.name] for each in rest))


class _Call:
    """A call's arguments and the module's attributes: their distinct tensors, and a key for all the rest."""

    def __init__(self, nest: Any) -> None:
        self.leaves, self.structure = tree_flatten(nest)
        self.tensors = list({id(leaf): leaf for leaf in self.leaves if isinstance(leaf, Tensor)}.values())
        self._positions = {id(tensor): position for position, tensor in enumerate(self.tensors)}
        modes = torch.is_grad_enabled(), torch.get_default_dtype(), *autocast_types().items()
        memories = set(map(storage_of, self.tensors))  # a check must see a write through another view
        self.key = str(self.structure), modes, len(memories), *map(self._key, self.leaves)

    def _key(self, leaf: Any) -> Hashable:
        if not isinstance(leaf, Tensor):
            return repr(leaf) if isinstance(leaf, _PLAIN) else type(leaf).__name__  # `repr` tells 1 from 1.0 and True
        strides = leaf.stride() if leaf.layout == torch.strided else None
        return self._positions[id(leaf)], leaf.shape, strides, leaf.dtype, leaf.device, leaf.requires_grad

    def with_tensors(self, tensors: list[Tensor]) -> Any:
        leaves = [tensors[self._positions[id(leaf)]] if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.structure)


def _identities(value: Any) -> list[Any]:
    return [id(leaf) if isinstance(leaf, Tensor) else repr(leaf) for leaf in tree_leaves(value)]


def _describe(leaf: Any) -> str:
    return f"{leaf.layout} tensor" if isinstance(leaf, Tensor) else type(leaf).__name__


def _starting_with(answers: Answers, paths: list[_Path]) -> list[_Path]:
    return [path for path in paths if path.check.answers[: len(answers)] == answers]


def _source(error: BaseException | None) -> str:
    """The innermost line in the traceback that TorchScript's interpreter puts in its message."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', str(error))
    return ":".join(frames[-1]) if frames else ""
