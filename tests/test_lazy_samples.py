"""torch's own samples of its ops and modules (`OpInfo`, `ModuleInfo`), given a lazy tensor and a plain one."""

import copy
import warnings
from functools import partial
from itertools import islice, product

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from lowtide.lazy import programs
from lowtide.lazy.recorder import memory_of
from lowtide.lazy.starts import recorded_head
from lowtide.options import Options
from lowtide.policy import changed_policy

pytestmark = pytest.mark.slow

SAMPLES = 4
LAYOUTS = {"contiguous": lambda ndim: list(range(ndim)), "channels last": lambda ndim: [0, *range(2, ndim), 1][:ndim]}
LAYOUTS["reversed"] = lambda ndim: list(reversed(range(ndim)))


@pytest.fixture(autouse=True)
def every_head_is_recorded(monkeypatch):
    """Thousands of records are too many to compile, so they run as the Python functions that they are."""
    monkeypatch.setattr(programs, "_compiled", lambda function, *_: function)
    with changed_policy(on_demand_bytes=0, most_copied=1000, most_structures=1000), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def from_a_head(values, layout, *, lazy):
    """`values` as the result of a matmul, and the leaf that its gradient goes to."""
    order = LAYOUTS[layout](values.ndim)
    stored = values.detach().permute(order)
    leaf = stored.reshape(-1, stored.shape[-1]).clone(memory_format=torch.contiguous_format).requires_grad_()
    operands = leaf, torch.eye(leaf.shape[-1], dtype=leaf.dtype)
    site = programs.Site(programs.RECORDED, Options(), "")
    matrix = recorded_head(site, torch.mm, operands, {}, operands) if lazy else torch.mm(*operands)
    return matrix.view(stored.shape).permute([order.index(dim) for dim in range(values.ndim)]), leaf


def can_come_from_a_head(values):
    is_dense = isinstance(values, torch.Tensor) and values.layout is torch.strided and values.is_floating_point()
    return is_dense and 0 < values.ndim < 10 and 0 < values.numel() < 1 << 16 and values.isfinite().all()


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided]


def strides_of(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def observed(call, values, others, layout, *, lazy, cast=None):
    """All that a user can see of `call(tensor, *others)`, and whether the tensor was still lazy after it."""
    torch.manual_seed(0)
    tensor, leaf = from_a_head(values, layout, lazy=lazy)
    tensor = tensor.to(cast) if cast else tensor
    others = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), others)
    try:
        results = tensors_in(call(tensor, *others))
    except Exception as error:
        return {"error": type(error).__name__}, False
    waits = memory_of(tensor) is not None
    seen = {"types": repr([(x.dtype, x.requires_grad, strides_of(x)) for x in results])}
    trained = [x for x in results if x.requires_grad and x.is_floating_point()]
    try:
        if trained:
            sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in trained).backward()
    except Exception as error:
        seen["error in backward"] = type(error).__name__
    else:
        seen["gradients"] = [leaf.grad, *(x.grad for x in tensors_in(others) if x.is_leaf)]
    seen["values"] = [x.detach().clone() for x in (*results, tensor, *tensors_in(others))]
    return seen, waits


def difference(eager, lazy):
    texts = [{key: value for key, value in each.items() if isinstance(value, str)} for each in (eager, lazy)]
    if texts[0] != texts[1]:
        return f"{texts[1]}, where eager has {texts[0]}"
    tensors = [{key: value for key, value in each.items() if not isinstance(value, str)} for each in (eager, lazy)]
    try:
        torch.testing.assert_close(tensors[1], tensors[0], equal_nan=True, rtol=1e-7, atol=1e-7)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


class Tally:
    def __init__(self):
        self.wrong, self.recorded = {}, set()

    def compare(self, name, play):
        (eager, _), (lazy, waits) = play(lazy=False), play(lazy=True)
        if found := difference(eager, lazy):
            self.wrong.setdefault(name, found)
        if waits:
            self.recorded.add(name)

    def check(self):
        assert not self.wrong, "\n".join(f"{name}: {found}" for name, found in self.wrong.items())


@pytest.fixture(scope="module")
def ops():
    with warnings.catch_warnings(), torch.random.fork_rng(devices=()):
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    # What `empty` and `resize_` leave in memory differs between any two calls.
    usable = (op for op in op_db if torch.float64 in op.supported_dtypes("cpu"))
    return [op for op in usable if "empty" not in op.name and "resize" not in op.name]


def with_sample(function):
    return lambda tensor, args, kwargs: function(tensor, *args, **kwargs)


def samples_of(op):
    samples = op.sample_inputs("cpu", torch.float64, requires_grad=op.supports_autograd)
    usable = [sample for sample in islice(samples, 10 * SAMPLES) if can_come_from_a_head(sample.input)]
    return usable[:: -(-len(usable) // SAMPLES) or 1]


def test_ops_give_eagers_values_strides_and_gradients(ops):
    tally = Tally()
    for op in ops:
        in_place = None if op.name == "addbmm" else op.inplace_variant  # it resizes its target, which no view allows
        for sample, function in product(samples_of(op), filter(None, (op, in_place))):
            for layout in list(LAYOUTS)[: sample.input.ndim]:
                play = partial(observed, with_sample(function), sample.input, (sample.args, sample.kwargs), layout)
                tally.compare(op.full_name if function is op else f"{op.full_name} in place", play)
    tally.check()
    assert len(tally.recorded) > 350


def test_ops_raise_eagers_errors_at_once(ops):
    tally = Tally()
    for op in ops:
        bad = [(each.sample_input, None) for each in (op.error_inputs("cpu") if op.error_inputs_func else ())]
        lacking = [each for each in (torch.float16, torch.bfloat16, torch.bool) if not op.supports_dtype(each, "cpu")]
        for sample, cast in [*bad, *product(samples_of(op)[-1:], lacking)]:
            if can_come_from_a_head(sample.input):
                call, others = with_sample(op), (sample.args, sample.kwargs)
                tally.compare(op.full_name, partial(observed, call, sample.input, others, "contiguous", cast=cast))
    tally.check()


def test_modules_give_eagers_results_and_buffers():
    from torch.testing._internal.common_modules import module_db

    def play(module, given, layout, *, lazy):
        module = copy.deepcopy(module)
        seen, waits = observed(with_sample(module), given.args[0], (given.args[1:], given.kwargs), layout, lazy=lazy)
        return seen | {"state": [*module.buffers(), *(weight.grad for weight in module.parameters())]}, waits

    tally = Tally()
    for info, training in product(module_db, (True, False)):
        inputs = info.module_inputs_func(info, device="cpu", dtype=torch.float64, requires_grad=True, training=training)
        usable = [
            each for each in inputs if each.forward_input and can_come_from_a_head((*each.forward_input.args, 0)[0])
        ]
        for each in usable[:SAMPLES] if training or info.train_and_eval_differ else ():
            module = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs)
            for layout in list(LAYOUTS)[: each.forward_input.args[0].ndim]:
                tally.compare(info.name, partial(play, module.double().train(training), each.forward_input, layout))
    tally.check()
    assert len(tally.recorded) > 30
