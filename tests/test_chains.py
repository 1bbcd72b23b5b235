"""`fuse_chain` and `reuse`: which ATen calls a chain becomes, and that no write in place can be seen."""

import math
import random
from functools import partial

import pytest
import torch

import lowtide
from lowtide.measure.compare import assert_same
from lowtide.measure.meter import working_bytes
from lowtide.measure.results import snapshot
from tests.training import compiled, fired


def operands(dtype=torch.float32, size=64):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.rand(size, size, generator=generator) + 0.5 for _ in range(3)]
    return [*(tensor.to(dtype) for tensor in tensors), torch.tensor(0.3).to(dtype)]


def calls(function, make=operands, **options):
    """Check `function` against eager, its changes to its operands included, and name the calls on whole tensors."""

    def outcome(run, args):
        return snapshot({"result": run(*args), "operands": args})

    run = compiled(function, **options)
    wide = [tensor.double() for tensor in make()]
    assert_same(outcome(run, make()), outcome(function, make()), outcome(function, wide))
    [plan] = lowtide.explain(run, *make()).plans
    return [op.name for op in plan.graph.ops if op.values and op.result.numel > 1 and not op.is_view]


CHAINS = [
    (lambda a, b, c, s: a + 0.3 * b, ["add_"]),
    (lambda a, b, c, s: b * s + a, ["add_"]),
    (lambda a, b, c, s: a - (-b) / s / 2, ["add_"]),
    (lambda a, b, c, s: s * b - a, ["mul_", "add_"]),
    (lambda a, b, c, s: a + 0.3 * b * c, ["addcmul_"]),
    (lambda a, b, c, s: (b * (c * s)) * 2 + a, ["addcmul_"]),
    (lambda a, b, c, s: a - s * b**2, ["addcmul_"]),
    (lambda a, b, c, s: a - 0.3 * b / c, ["addcdiv_"]),
    (lambda a, b, c, s: (b / s) / (c / 3) + a, ["addcdiv_"]),
    (lambda a, b, c, s: a + 0.1 * (b - a), ["lerp_"]),
    (lambda a, b, c, s: 0.9 * a + 0.1 * b, ["mul_", "add_"]),
    (lambda a, b, c, s: (1 - s) * b * b + a * s, ["mul_", "addcmul_"]),
]


@pytest.mark.parametrize(("formula", "expected"), CHAINS)
def test_a_chain_into_its_own_operand(formula, expected):
    large = partial(operands, size=1024)  # or the calls on scalars would cost more than fusing saves
    assert calls(lambda a, *rest: a.copy_(formula(a, *rest)), large) == expected


def test_a_product_that_is_read_twice_is_kept():
    assert "addcmul" not in "".join(calls(lambda a, b, c, s: (a + (product := b * c), product)))


def test_half_precision_keeps_its_scalars():
    names = calls(lambda a, b, c, s: a.copy_(a + 0.001 * b * c), lambda: operands(torch.bfloat16))
    assert names == ["mul", "mul_", "add_"]


@pytest.mark.parametrize("special", [math.inf, math.nan, 0.0])
@pytest.mark.parametrize("place", [0, 1, 3])
def test_infinities_are_where_eager_has_them(special, place):
    def make():
        tensors = operands()
        tensors[place].view(-1)[0] = special
        return tensors

    calls(lambda a, b, c, s: (0.9 * a + 0.1 * b, a + 0.1 * (b - a), a + 0.7 * (b - a), a - b / s / c), make)


def reads_its_transpose(a, b, c, s):
    a.copy_(a.T * 0.5 + b)


def returns_the_old_value(a, b, c, s):
    old = a * 1
    a += s * b
    return old + c, old


def reads_the_old_value_late(a, b, c, s):
    new = 0.5 * a + b
    c -= a
    a.copy_(new)


def reads_the_new_value(a, b, c, s):
    a -= s * b
    return a.sqrt() * 2


def swaps(a, b, c, s):
    new_a, new_b = b + s * c, a - s * c
    a.copy_(new_a)
    b.copy_(new_b)


def writes_a_slice(a, b, c, s):
    a[1:] += s * a[:-1].clone()
    b[:, ::2] *= s


def writes_one_value_twice(a, b, c, s):
    a.copy_(new := a + s * c)
    b.copy_(new)


@pytest.mark.parametrize(
    "function",
    [
        reads_its_transpose,
        returns_the_old_value,
        reads_the_old_value_late,
        reads_the_new_value,
        swaps,
        writes_a_slice,
        writes_one_value_twice,
    ],
)
def test_no_write_in_place_can_be_seen(function):
    assert calls(function)


def test_operands_that_share_memory():
    def make():
        a, *rest = operands()
        return [a, a.T, *rest[1:]]

    def update(a, b, c, s):
        a.copy_(0.5 * a + s * b * c)

    got, wanted = make(), make()
    compiled(update)(*got)
    update(*wanted)
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("seed", range(12))
def test_random_updates(seed):
    draw = random.Random(seed)
    program = [(draw.randrange(8), *(draw.randrange(3 + line) for _ in range(3))) for line in range(10)]

    def update(a, b, c, s):
        values = [a, b, c]
        for kind, *places in program:
            x, y, z = (values[place] for place in places)
            if kind < 6:
                values.append([x + s * y, 0.5 * x - y * z, x / (y.abs() + 1), x.T * s, x + 0.1 * (y - x), -x][kind])
            else:
                values.append(values[places[0] % 3].copy_(y + 0.25 * z))
        return values[-1] * 2

    assert calls(update)


def test_a_chain_needs_one_buffer():
    def chain(a, b, c, s):
        return (c / ((a * s).exp() + 1)).tanh() - b

    args, run = operands(), compiled(chain)
    assert "reuse" in fired(lowtide.explain(run, *args))
    assert working_bytes(lambda: run(*args)) < 1.1 * args[0].nbytes


def test_a_reduction_runs_as_soon_as_it_frees_its_operand():
    def spread(a, b, c, s):
        products = [a @ b, b @ c, c @ a, a @ a]
        return sum(product.amax() for product in products)

    args, run = operands(), compiled(spread)
    assert "schedule" in fired(lowtide.explain(run, *args))
    assert torch.equal(run(*args), spread(*args))
    assert working_bytes(lambda: run(*args)) < 1.1 * args[0].nbytes
