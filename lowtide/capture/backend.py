"""The Dynamo backend, which every front end goes through."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from lowtide import registrations
from lowtide.cache.folder import private_folder
from lowtide.capture.aliases import sharing_of
from lowtide.capture.callers import callers_of_next_graph
from lowtide.capture.eager_reads import eager_reads
from lowtide.capture.executors import runnable_here
from lowtide.capture.fallbacks import fall_back
from lowtide.capture.heads import compile_before_head
from lowtide.capture.joint import read_joint
from lowtide.capture.layers.tracing import traced_by_layers
from lowtide.capture.offloading import making_room, place_where_they_are
from lowtide.capture.overrides import in_effect
from lowtide.capture.preconditions import unmark_bodies, with_preconditions
from lowtide.capture.repeatable import recipe_for
from lowtide.capture.scalars import compile_around_scalars
from lowtide.capture.traces import Trace, cached_trace
from lowtide.capture.writes import OVERLAP, hiding_data_writes, unless_inputs_overlap
from lowtide.compat.aot import DYNAMO_SIGNALS, Convention, Prepared, flatten_list_inputs, stock_inductor
from lowtide.compat.dataless import has_data
from lowtide.compat.decompositions import MENDED, checking_one_hot, reduced_losses
from lowtide.compat.dynamo import graph_break_of
from lowtide.compat.dynamo_graphs import attached_refusals, has_watched_errors, replacing_nodes
from lowtide.compat.functions import let_backwards_be_differentiated, may_differentiate_once_too_often
from lowtide.compat.generators import drawing_in_eagers_layout
from lowtide.compat.inductor import inductor_decompositions, run_joint_passes
from lowtide.compat.provenance import copy_forward_origins, number_checkpoints, numbering_backward_ops
from lowtide.compat.symbolic import undisturbed
from lowtide.compat.warming import warm_up_cpp
from lowtide.errors import survive
from lowtide.execute.failures import AsWrittenError, Transaction, make_final, restoring_generators_on_failure
from lowtide.execute.signals import hold_signals
from lowtide.graph.from_fx import UnsupportedGraphError
from lowtide.graph.intrinsics import CUT
from lowtide.graph.ops import Family, info_of
from lowtide.hosting.tensor import Hosted
from lowtide.options import Options
from lowtide.patching import Need, install_patches
from lowtide.progress import progress
from lowtide.remarks import Edit, Refusal
from lowtide.rewrites.decompositions.convolutions import with_unpadded_images
from lowtide.rewrites.decompositions.gradients import with_local_gradients
from lowtide.rewrites.decompositions.labels import DECOMPOSITIONS
from lowtide.rewrites.decompositions.norms import with_whole_norms
from lowtide.rewrites.decompositions.statistics import with_wide_statistics
from lowtide.runtime.as_written import unless_leaner
from lowtide.runtime.autograd import Differentiable
from lowtide.runtime.eager import InEager, op_by_op
from lowtide.runtime.program import Program
from lowtide.runtime.recipe import Recipe
from lowtide.search.preflight import check_traced_ops

_LARGE_GRAPH = 100


def __getattr__(name: str) -> Callable[..., Any]:
    """`backend` is the entry point. Its loading is the only notice that `torch.compile` gives before it traces."""
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lowtide.capture.torch_compile import backend

    install_patches(Need.BACKEND)
    return backend


class _Obstacle(Exception):
    """Why a graph cannot be rewritten, and whether it writes to its inputs."""


@dataclass(frozen=True)
class Backend:
    """Equal options and registrations make equal backends, so that Dynamo reuses what it compiled for another."""

    options: Options
    registered: int = field(default_factory=registrations.version)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        install_patches()
        private_folder()  # before Inductor loads anything
        with undisturbed():  # here, since a head's weight may reach no plan. Dynamo makes its guards afterwards.
            place_where_they_are(inputs, self.options, trains=torch.is_grad_enabled())
        if any(isinstance(each, (list, tuple, dict)) for each in inputs):
            return Transaction(flatten_list_inputs(module, inputs, self))
        if may_differentiate_once_too_often(module):
            why = Refusal("capture", "create_graph=True meets a function that is once_differentiable")
            return Transaction(_refused(_as_written, partial(fall_back, why, in_effect(self.options)), writes=False))
        let_backwards_be_differentiated(module)
        compiler = partial(compile_around_scalars, compile_tensors=self._compile_tensors)
        return Transaction(compile_before_head(module, inputs, in_effect(self.options), compiler))

    def _compile_tensors(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        options = runnable_here(in_effect(self.options), module)
        try:
            with progress("lowtide: tracing"):
                return _compile(module, inputs, options)
        except DYNAMO_SIGNALS:
            raise
        except _Obstacle as obstacle:
            reason, writes = obstacle.args
            announce = partial(fall_back, Refusal("capture", reason, hint="that graph runs unrewritten"), options)
            # Inductor's backward has no second derivative, and does not stop at a returned activation.
            is_trained = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs)
            is_generated = options.executor == "inductor" and not (
                is_trained or any(isinstance(x, Hosted) for x in inputs)
            )
            run = partial(stock_inductor, module, inputs) if is_generated else partial(op_by_op, module)
        except Exception as error:
            why = Refusal("capture", survive(error, "capture", "The graph runs eagerly", strict=options.strict))
            announce, run, writes = partial(fall_back, why, options, has_warned=True), partial(op_by_op, module), True
        # An unrewritten graph may write before its checks run. If it has both, run the user's code as written.
        return _refused(_as_written if writes and has_watched_errors(module) else run(), announce, writes=writes)


def _compile(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    prepared = Prepared(module, inputs)
    trace = cached_trace(prepared, options, partial(_trace, prepared, options))
    convention, graph, returns = trace.convention, trace.joint.graph, trace.convention.graph_returns
    refusals = [*(breaks := _graph_breaks(module)), *attached_refusals(module.graph)]
    callers, in_eager = callers_of_next_graph(), InEager(module, prepared.lifted)
    program = Program(trace.joint, returns, options, refusals, in_eager, callers, has_break=bool(breaks))
    # Every op with effects counts, since a custom op may draw without saying so.
    drawing = {value.device for op in graph.ops if op.is_ordered and op.target is not CUT for value in op.values}
    if returns is None:
        run = _without_autograd(program, prepared, convention)
    else:
        run = _with_autograd(program, prepared, recipe_for(in_eager, convention, graph, drawing))
    writes = convention.writes_inputs
    as_written = _as_written if writes and has_watched_errors(module) else op_by_op(module)
    leaner = _as_written if replacing_nodes(module) else as_written  # only the code itself frees what it replaces
    run = unless_leaner(
        making_room(_undoing_draws(run, drawing), prepared.lifted), _refused(leaner, lambda: None, writes=writes)
    )
    if writes:
        instead = _refused(as_written, partial(fall_back, OVERLAP, options), writes=True)
        run = unless_inputs_overlap(run, instead, prepared, convention)
    return torch.compiler.disable(run)


def _trace(prepared: Prepared, options: Options) -> Trace:
    generates = options.executor == "inductor"
    if generates and _is_large_and_on_a_cpu(prepared):
        warm_up_cpp()
    decompositions = with_preconditions((_for_generated_code() if generates else reduced_losses()) | DECOMPOSITIONS)
    number_checkpoints(prepared.module)
    with (
        numbering_backward_ops(prepared.module),
        drawing_in_eagers_layout(),
        checking_one_hot(),
        traced_by_layers(prepared, decompositions, once=options.allows("trace_once")) as outline,
    ):
        traced, convention = outline.traced, outline.traced.convention
        if traced.obstacle:
            raise _Obstacle(traced.obstacle, convention.writes_inputs)
        if convention.merges_inputs and convention.needs_autograd:
            raise _Obstacle("a graph that needs a backward writes to inputs that overlap", True)
        module = outline.written_out(_tidied)
        returns = convention.graph_returns
        reads = eager_reads(module, returns) if returns else None
        sharing = sharing_of(module)
        if generates:
            module = outline.written_out(partial(run_joint_passes, mode=traced.fake_mode, patterns=not _draws(module)))
        frozen = [] if convention.merges_inputs else convention.parts.within(prepared.frozen)
        try:
            joint = read_joint(module, returns, sharing, reads, frozen, generates=generates)
        except UnsupportedGraphError as obstacle:
            raise _Obstacle(str(obstacle), convention.writes_inputs) from obstacle
        if all(has_data(each) for each in prepared.inputs if isinstance(each, Tensor)):
            with undisturbed():
                check_traced_ops(joint.graph)
        return Trace(joint, convention)


def _tidied(module: fx.GraphModule) -> fx.GraphModule:
    unmark_bodies(module)
    copy_forward_origins(module)
    return module


def _is_large_and_on_a_cpu(prepared: Prepared) -> bool:
    """A small graph is planned in a moment, and may need no kernel at all."""
    graphs = (each.graph for each in prepared.module.modules() if isinstance(each, fx.GraphModule))
    is_on_cpu = all(each.is_cpu and has_data(each) for each in prepared.inputs if isinstance(each, Tensor))
    return is_on_cpu and sum(len(graph.nodes) for graph in graphs) >= _LARGE_GRAPH


def _for_generated_code() -> dict[Any, Callable[..., Any]]:
    table = with_local_gradients(with_wide_statistics(inductor_decompositions()))
    return with_whole_norms(with_unpadded_images(table)) | MENDED


def _without_autograd(program: Program, prepared: Prepared, convention: Convention) -> Callable[..., Any]:
    unwrap = prepared.unwrapper(convention)

    def forward(args: list[Any]) -> list[Any]:
        _, run = program.prepare(args, inputs := unwrap(args))
        args.clear()
        return convention.parts.outputs(run.runner.forward(inputs, run.sizes))

    wrapped = prepared.wrap(convention, forward, [])
    return wrapped if convention.merges_inputs else hiding_data_writes(wrapped, prepared, convention)


def _with_autograd(program: Program, prepared: Prepared, recipe: Recipe) -> Callable[..., Any]:
    convention = recipe.convention
    graph = Differentiable(program, recipe, prepared.unwrapper(convention))
    # Detach the inputs that get no gradient. Otherwise autograd would go on into the ops that made them.
    floating = graph.parts.owners([at for at, value in enumerate(program.joint.graph.inputs) if value.is_floating])
    return partial(graph.call_through, prepared.wrap(convention, graph, sorted({*floating} - {*graph.trained})))


def _undoing_draws(run: Callable[..., Any], devices: Collection[torch.device]) -> Callable[..., Any]:
    """Restore the generators if `run` fails, because its code may run again and must draw the same numbers."""

    def undoing(*args: Any) -> Any:
        with restoring_generators_on_failure(devices):
            return run(*args)

    return undoing if devices else run


def _draws(module: fx.GraphModule) -> bool:
    """Whether the graph draws outside attention.

    Inductor's patterns could then fuse a dropout and change its numbers.
    """
    calls = [node.target for node in module.graph.nodes if info_of(node.target).family is not Family.ATTENTION]
    return any(torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) for target in calls)


def _graph_breaks(module: fx.GraphModule) -> list[Refusal]:
    found = graph_break_of(module)
    hint = Edit("each side of a graph break is planned alone: move what causes it out of the compiled code")
    return [Refusal("capture", f"graph break: {found[0]}", found[1], hint)] if found else []


def _refused(run: Callable[..., Any], announce: Callable[[], None], *, writes: bool) -> Callable[..., Any]:
    def refused(*args: Any) -> Any:
        announce()
        if writes and run is not _as_written:
            hold_signals()
        try:
            with restoring_generators_on_failure({arg.device for arg in args if isinstance(arg, Tensor)}):
                return run(*args)
        except Exception as error:
            if writes and run is not _as_written:
                make_final(error)
            raise

    return torch.compiler.disable(refused)


def _as_written(*_: Any) -> NoReturn:
    raise AsWrittenError
