"""The split table against torch's own samples of its ops (`OpInfo`), forward and backward."""

import warnings
from collections import defaultdict
from contextlib import suppress
from itertools import islice

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lowtide.execute.driver import runnable
from lowtide.graph.ops import info_of
from lowtide.graph.validate import validate
from lowtide.options import Options
from tests.splitting import is_accounted_for, one_call, sharded_versions

pytestmark = pytest.mark.slow

SAMPLES, CALLS = 12, 6


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Calls(TorchDispatchMode):
    """For each overload, a few calls with different arguments."""

    def __init__(self):
        super().__init__()
        self.of = defaultdict(dict)

    def __torch_dispatch__(self, target, types, args=(), kwargs=None):
        given, tensors, known = (args, kwargs or {}), tensors_in((args, kwargs)), self.of[target]
        is_plain = all(x.layout is torch.strided and x.numel() and not x._is_zerotensor() for x in tensors)
        if is_plain and len(known) < CALLS and any(x.numel() > 2 for x in tensors):
            key = repr(tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), given))
            known[key] = tree_map_only(torch.Tensor, lambda x: x.detach().resolve_conj().clone(), given)
        return target(*given[0], **given[1])


@pytest.fixture(scope="module")
def calls():
    with warnings.catch_warnings(), torch.random.fork_rng(devices=()):
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

        seen = Calls()
        for op in (op for op in op_db if torch.float64 in op.supported_dtypes("cpu")):
            for sample in islice(op.sample_inputs("cpu", torch.float64, requires_grad=op.supports_autograd), SAMPLES):
                with suppress(NotImplementedError, AssertionError), seen:  # some need a GPU, or a sparse gradient
                    results = [
                        x for x in tensors_in(op(sample.input, *sample.args, **sample.kwargs)) if x.requires_grad
                    ]
                    torch.autograd.backward(results, [torch.rand_like(x) for x in results])
    return {target: list(each.values()) for target, each in seen.of.items() if target.namespace == "aten"}


def test_every_op_has_a_rule_or_a_reason(calls):
    assert len(calls) > 500
    assert [str(target) for target in calls if not is_accounted_for(target)] == []


def has_rule(target):
    record = info_of(target)
    is_traced = torch.Tag.data_dependent_output not in target.tags
    return record.split and record.pure and is_traced and not record.uninitialised


def test_every_rule_gives_what_the_whole_op_gives(calls):
    options, wrong, split_ops = Options(executor="aten"), [], set()
    for target in filter(has_rule, calls):
        for args, kwargs in calls[target]:
            graph, tensors = one_call(target, *args, dict(kwargs))
            expected = runnable(graph, options)(list(tensors), {})
            for split, sharded in sharded_versions(graph, rows=2):
                split_ops.add(target)
                try:
                    validate(sharded, graph)
                    actual = runnable(sharded, options)(list(tensors), {})
                    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10, equal_nan=True)
                except Exception as error:
                    wrong.append(f"{graph.ops[-1]} along {split}: {error}")
    assert not wrong, "\n".join(wrong)
    assert len(split_ops) > 300
