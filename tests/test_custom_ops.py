"""A custom op that its user has described is sharded and recomputed like a built-in one."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lowtide
from lowtide.graph.intrinsics import Loop
from lowtide.measure.meter import working_bytes
from tests.helpers import assert_same_as_eager, fired

QUICK = {"executor": "aten"}


def custom(fake):
    def define(function):
        op = torch.library.custom_op(f"described::{function.__name__}", function, mutates_args=())
        op.register_fake(fake)
        return op

    return define


def saving_inputs(ctx, inputs, output):
    ctx.limit = inputs[-1] if isinstance(inputs[-1], float) else None
    ctx.save_for_backward(*(each for each in inputs if isinstance(each, Tensor)))


@custom(lambda x, limit: torch.empty_like(x))
def cap(x: Tensor, limit: float) -> Tensor:
    return x.view(-1).div(limit).tanh_().mul_(limit).view(x.shape)  # like many kernels, it needs contiguous memory


@custom(lambda gradient, x, limit: torch.empty_like(x))
def cap_backward(gradient: Tensor, x: Tensor, limit: float) -> Tensor:
    return x.div(limit).tanh_().square_().neg_().add_(1).mul_(gradient)


@custom(lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(weight)))
def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


@custom(lambda gradient, x, weight: (torch.empty_like(x), torch.empty_like(weight)))
def project_backward(gradient: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return gradient @ weight, gradient.flatten(0, -2).T @ x.flatten(0, -2)


@custom(lambda x: x.new_empty(()))
def total_cosh(x: Tensor) -> Tensor:
    """A row of zeros adds to it."""
    return x.cosh().sum()


@custom(torch.empty_like)
def centre(x: Tensor) -> Tensor:
    return x - x.mean(0)


cap.register_autograd(
    lambda context, g: (cap_backward(g, *context.saved_tensors, context.limit), None), setup_context=saving_inputs
)
project.register_autograd(
    lambda context, g: (*project_backward(g, *context.saved_tensors), None), setup_context=saving_inputs
)
total_cosh.register_autograd(lambda context, g: g * context.saved_tensors[0].sinh(), setup_context=saving_inputs)
centre.register_autograd(lambda context, g: centre(g))


@pytest.fixture(autouse=True)
def undescribed():
    yield
    for op in (cap, cap_backward, project, project_backward, total_cosh, centre):
        lowtide.describe_op(op, pure=False)


def describe_cap(split="...", **more):
    lowtide.describe_op(cap, pure=True, split=f"{split} -> {split}", **more)
    lowtide.describe_op(cap_backward, pure=True, split=f"{split}, {split} -> {split}", linear="gradient")


def describe_project():
    lowtide.describe_op(
        project, pure=True, split="..._, __, _ -> ..._", flops=lambda x, weight, bias: 2 * x.numel() * len(weight)
    )
    lowtide.describe_op(
        project_backward,
        pure=True,
        split="..._, ..._, __ -> ..._, __",
        sums="...",
        linear="gradient",
        flops=lambda gradient, x, weight: 4 * x.numel() * len(weight),
    )


class Head(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.weight, self.loss = nn.Parameter(torch.randn(1001, 16) / 4), loss

    def forward(self, hidden, target):
        return self.loss(hidden, self.weight, target)


def capped(hidden, weight, target):
    return F.cross_entropy(cap(hidden @ weight.T, 3.0).flatten(0, -2), target.flatten())


def batch(*rows):
    return torch.randn(*rows, 16, requires_grad=True), torch.randint(1001, rows)


def peak_of(model, *args, **options):
    lowtide.apply_passes(model, **QUICK, strict=True, **options)
    return working_bytes(lambda: model(*args).backward())


def looped(report):
    loops = [op.target for op in report.plans[0].graph.ops if isinstance(op.target, Loop)]
    return [{op.name.removeprefix("described::") for op in loop.body.ops} for loop in loops]


def test_describing_an_op_lets_its_tensor_be_sharded():
    model, data = Head(capped), batch(1000)
    before = peak_of(model, *data)
    assert "describe_op" in next(each for each in lowtide.explain(model, *data).refusals if each.rule == "shard").hint
    describe_cap()
    assert peak_of(model, *data) < before / 5  # with no reset of what Dynamo compiled
    (loop,) = looped(assert_same_as_eager(Head(capped), *data, **QUICK))  # one loop, because backward is linear
    assert {"cap", "cap_backward"} <= loop


@pytest.mark.parametrize("executor", ["aten", "inductor"])
def test_a_summed_result_and_an_absent_argument(executor):
    def loss(hidden, weight, target):
        return project(hidden, weight, None).square().mean()

    describe_project()
    report = assert_same_as_eager(Head(loss), *batch(5, 41), executor=executor, shard_size=48)
    assert {"project", "project_backward"} <= set.union(*looped(report))


def test_a_shard_of_an_inner_dimension_is_made_contiguous():
    def loss(hidden, weight, wide):
        return (cap(wide, 3.0) * (hidden @ weight.T)).sum()

    describe_cap("_n")
    report = assert_same_as_eager(Head(loss), batch(20)[0], torch.randn(20, 1001), **QUICK, shard_size=300)
    assert "cap" in set.union(*looped(report))


def test_rows_outside_a_slice_stay_out_of_a_sum():
    def loss(hidden, weight, target):
        return total_cosh((hidden @ weight.T)[:, :-1] / 8)

    lowtide.describe_op(total_cosh, pure=True, split="... ->", sums="...")
    assert_same_as_eager(Head(loss), *batch(5, 11), **QUICK, shard_size=8)


def test_sizes_may_change():
    describe_cap(scratch=lambda x, limit: x.nbytes // 100)
    model = Head(capped)
    compiled = lowtide.apply_passes(model.forward, **QUICK, shard_size=16, strict=True)
    for rows in (40, 50, 33):
        data = batch(rows)
        torch.testing.assert_close(*(torch.autograd.grad(run(*data), model.weight) for run in (compiled, model)))
    assert "cap" in looped(lowtide.explain(compiled, *data))[0]


def test_a_pure_op_is_recomputed():
    class Tower(nn.Module):
        def forward(self, x):
            for _ in range(12):
                x = cap(x, 3.0)
            return x.sum()

    x, options = torch.randn(256, 256, requires_grad=True), {"budget": "min", "disable": "shard"}
    before = peak_of(Tower(), x, **options)
    describe_cap()
    assert peak_of(Tower(), x, **options) < 0.75 * before
    assert "recompute" in fired(assert_same_as_eager(Tower(), x, **QUICK, **options))


def test_flops_and_scratch_reach_the_models():
    def estimate(**facts):
        lowtide.describe_op(cap, pure=True, **facts)
        compiled = lowtide.apply_passes(lambda x: cap(x, 3.0), **QUICK, strict=True)
        return lowtide.explain(compiled, torch.ones(100)).plans[0].estimate

    plain, described = estimate(), estimate(flops=1e15, scratch=lambda x, limit: x.nbytes * limit)
    assert described.peak - plain.peak == 1200
    assert plain.seconds < 1 < described.seconds


def test_verify_blames_the_pass_that_trusted_a_wrong_description():
    lowtide.describe_op(centre, pure=True, split="... -> ...")
    model = Head(lambda hidden, weight, target: F.cross_entropy(centre(hidden @ weight.T), target))
    with pytest.raises(lowtide.MismatchError, match="at fault is 'shard'"):
        lowtide.verify(lowtide.apply_passes(model, **QUICK, shard_size=8), *batch(20))


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"split": "n -> n"}, r"described::cap does not fit.*'n' stands for float32\[20, 1001\]"),
        ({"split": "mn -> nm"}, "'n' has the sizes 1001 and 20"),
        ({"scratch": lambda x, limit: x.shape[2]}, "the scratch function of described::cap raised IndexError"),
        ({"flops": lambda x, limit: x.shape}, "the flops function of described::cap returned"),
    ],
)
def test_a_description_that_does_not_fit_a_call(facts, message):
    lowtide.describe_op(cap, pure=True, **facts)
    with pytest.raises(lowtide.LowtideError, match=message):
        lowtide.apply_passes(Head(capped), **QUICK, shard_size=8, strict=True)(*batch(20))


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"split": "mk, nk, n"}, 'needs one "->"'),
        ({"split": "mk, nk -> mn"}, "2 terms for the tensor arguments x, weight, bias"),
        ({"split": "m_, n_, n -> mn, mn"}, "2 terms for 1 results"),
        ({"split": "mk, nk, n -> mn"}, "a result lacks 'k'.*sums='k'"),
        ({"split": "m_, n_, n -> mn", "sums": "n"}, "does not reduce"),
        ({"split": "m_, n_, n -> mnz"}, "no argument has 'z'"),
        ({"split": "m_, nn, n -> mn"}, "'nn' repeats a letter"),
        ({"split": "m1, n_, n -> mn"}, "only letters"),
        ({"split": ["m_"]}, "are strings"),
        ({"sums": "k"}, "sums needs split"),
        ({"linear": ["x", ("weight", "offset")]}, "'offset', but its tensor arguments are x, weight, bias"),
        ({"linear": "x", "pure": False}, "need pure=True"),
        ({"pure": "yes"}, "True or False"),
        ({"flops": lambda x: 1}, "flops must take the op's arguments: x, weight, bias"),
        ({"scratch": -1}, "not negative"),
    ],
)
def test_a_bad_description_is_refused(facts, message):
    with pytest.raises((TypeError, ValueError), match=f"cannot describe described::project: .*{message}"):
        lowtide.describe_op(project, **{"pure": True, **facts})


@pytest.mark.parametrize(
    ("schema", "tags", "message"),
    [
        ("(Tensor(a!) x) -> Tensor", (), "writes to an argument"),
        ("(Tensor x) -> ()", (), "returns nothing"),
        ("(Tensor x) -> Tensor", (torch.Tag.nondeterministic_seeded,), "random numbers"),
        ("(Tensor x) -> int", (), "not a tensor"),
    ],
)
def test_a_schema_that_contradicts_the_description(schema, tags, message):
    with torch.library._scoped_library("described", "FRAGMENT") as library:
        library.define(f"odd{schema}", tags=tags)
        with pytest.raises(ValueError, match=message):
            lowtide.describe_op(torch.ops.described.odd, pure=True, split="n -> n")


def test_only_custom_ops_can_be_described():
    with pytest.raises(ValueError, match="not a custom op"):
        lowtide.describe_op(torch.ops.aten.sin.default, pure=False)
    with pytest.raises(TypeError, match="takes a custom op"):
        lowtide.describe_op(torch.sin, pure=True)
