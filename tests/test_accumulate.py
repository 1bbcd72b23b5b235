"""`accumulate` against explicit float64 matrices, against curvlinops, and on bad input."""

import copy
import re

import pytest
import scipy.optimize
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import lowtide
from lowtide.compat.dispatch import tree_leaves, tree_map
from lowtide.measure.meter import working_bytes
from tests.curvature import gauss_newton_product
from tests.test_manual import ROOT


def accumulate(*args, **kwargs):
    return lowtide.accumulate(*args, **{"executor": "aten", "strict": True, **kwargs})


def mlp(middle=None, classes=5):
    return nn.Sequential(nn.Linear(3, 4), middle or nn.Tanh(), nn.Linear(4, classes)).double()


def batches(*sizes, classes=5):
    return [(torch.randn(size, 3, dtype=torch.float64), torch.randint(classes, (size,))) for size in sizes]


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12 * expected.abs().max().item())


def explicit(model, loss_fn, data):
    """The loss, gradient, Hessian and Gauss-Newton matrix of all the data as one batch."""
    inputs, target = (torch.cat(parts) for parts in zip(*data, strict=True))
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    weights, example = parameters_to_vector(named.values()).detach(), model(inputs)

    def predict(flat):
        parts = zip(named.items(), flat.split([parameter.numel() for parameter in named.values()]), strict=True)
        output = torch.func.functional_call(model, {name: part.view_as(p) for (name, p), part in parts}, inputs)
        return torch.cat([leaf.flatten() for leaf in tree_leaves(output)])

    def score(flat):
        parts = iter(flat.split([leaf.numel() for leaf in tree_leaves(example)]))
        return loss_fn(tree_map(lambda leaf: next(parts).view_as(leaf).clone(), example), target)

    def loss(flat):
        return score(predict(flat))

    with sdpa_kernel(SDPBackend.MATH):
        outputs = jacobian(predict, weights)
        gauss_newton = outputs.T @ hessian(score, predict(weights)) @ outputs
        return loss(weights), jacobian(loss, weights), hessian(loss, weights), gauss_newton


def assert_matches_matrices(model, loss_fn, data, *, compiled=None, vectors=1, **keywords):
    loss, gradient, full, gauss_newton = explicit(model, loss_fn, data)
    rows = torch.randn(vectors, len(gradient), dtype=torch.float64)
    result = accumulate(compiled or model, loss_fn, iter(data), hessian=rows, gauss_newton=rows, **keywords)
    assert_close(result.loss, loss)
    assert_close(parameters_to_vector(result.gradient), gradient)
    assert_close(result.hessian_product, rows @ full)
    assert_close(result.gauss_newton_product, rows @ gauss_newton)
    assert all(parameter.grad is None for parameter in model.parameters())
    return result


def test_a_mean_over_unequal_batches_with_several_vectors_and_uneven_shards():
    result = assert_matches_matrices(mlp(), F.cross_entropy, batches(7, 11), vectors=2, shard_size=3)
    assert result.count == 18


def test_a_sum():
    assert_matches_matrices(mlp(), nn.CrossEntropyLoss(reduction="sum"), batches(4, 4), reduction="sum")


def test_counting_tokens_skips_a_batch_without_any():
    data = batches(6, 6, 6)
    data[0][1][:], data[1][1][:4] = -100, -100
    result = assert_matches_matrices(mlp(), F.cross_entropy, data, count=lambda _, target: (target != -100).sum())
    assert result.count == 8


class Attention(nn.Module):
    def forward(self, x):
        heads = x.view(-1, 1, 2, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).flatten(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(-1, 2, 2))[0].flatten(1)


class Branching(nn.Module):
    def forward(self, x):
        return x.sin() if x.abs().sum() > 0 else x


class Checkpointed(nn.Module):
    def forward(self, x):
        return checkpoint(torch.sin, x, use_reentrant=False)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class CustomBackward(nn.Module):
    def forward(self, x):
        return Cube.apply(x)


class Unused(nn.Tanh):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))


@pytest.mark.parametrize("middle", [Attention, Recurrent, Branching, Checkpointed, CustomBackward, Unused])
def test_awkward_layers(middle):
    assert_matches_matrices(mlp(middle()), F.cross_entropy, batches(4, 4), strict=False)


def test_outputs_that_feed_each_other_and_a_loss_that_works_in_place():
    class TwoOutputs(nn.Sequential):
        def forward(self, x):
            hidden = self[1](self[0](x))
            return {"hidden": hidden, "logits": self[2](hidden)}

    def loss_fn(output, target):
        logits = output["logits"].mul_(2)
        return F.cross_entropy(logits, target) + (output["hidden"] + logits[:, :4]).square().mean()

    assert_matches_matrices(TwoOutputs(*mlp()), loss_fn, batches(4, 4))


def test_frozen_parameters_are_left_out():
    model = mlp()
    model[0].weight.requires_grad_(False)
    assert len(assert_matches_matrices(model, F.cross_entropy, batches(4, 4)).gradient) == 3


@pytest.mark.parametrize("middle", [nn.Tanh, Branching])
def test_a_model_that_is_already_compiled(middle):
    model = mlp(middle())
    compiled = lowtide.apply_passes(copy.deepcopy(model), executor="aten")
    assert_matches_matrices(model, F.cross_entropy, batches(4, 4), compiled=compiled, strict=False)


def test_generated_kernels():
    model, data, vector = nn.Linear(3, 5).double(), batches(6, 6), torch.randn(20).double()
    result = accumulate(model, F.cross_entropy, data, gradient=False, hessian=vector, executor="inductor")
    assert_close(result.hessian_product, explicit(model, F.cross_entropy, data)[2] @ vector)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_against_curvlinops(reduction):
    curvlinops = pytest.importorskip("curvlinops")
    model, loss_fn = mlp(), nn.CrossEntropyLoss(reduction=reduction)
    loader = DataLoader(TensorDataset(*batches(16)[0]), batch_size=8)
    vector = [torch.randn_like(parameter) for parameter in model.parameters()]
    result = accumulate(model, loss_fn, loader, hessian=vector, gauss_newton=vector, reduction=reduction)
    for kind, product in (("Hessian", result.hessian_product), ("GGN", result.gauss_newton_product)):
        operator = getattr(curvlinops, f"{kind}LinearOperator")(model, loss_fn, trainable(model), loader)
        assert_close(parameters_to_vector(product), parameters_to_vector(operator @ vector))
    gradient, loss = operator.gradient_and_loss()
    assert_close(result.loss, loss)
    assert_close(parameters_to_vector(result.gradient), parameters_to_vector(gradient))


def test_products_come_back_in_the_form_of_their_vectors():
    model, data = mlp(), batches(4)
    vector = [torch.randn_like(parameter) for parameter in model.parameters()]
    listed, flat, nested = (
        accumulate(model, F.cross_entropy, data, gradient=False, hessian=form)
        for form in (vector, parameters_to_vector(vector), [vector])
    )
    assert_close(parameters_to_vector(listed.hessian_product), flat.hessian_product)
    assert_close(parameters_to_vector(nested.hessian_product[0]), flat.hessian_product)
    assert flat.gradient is None
    assert flat.gauss_newton_product is None


def test_a_mapping_is_both_inputs_and_target():
    class Scored(nn.Linear):
        def forward(self, x, labels):
            return {"loss": F.cross_entropy(super().forward(x), labels)}

    model, ((x, labels),) = Scored(3, 5).double(), batches(4)
    data = [{"x": x, "labels": labels}]
    assert_close(accumulate(model, lambda output, _: output["loss"], data).loss, model(x, labels)["loss"].detach())
    with pytest.raises(ValueError, match="only a loss that the model computed"):
        accumulate(model, lambda output, _: output["loss"], data, gauss_newton=trainable(model))


@pytest.mark.parametrize("middle", [nn.Tanh, Branching])
def test_one_forward_for_each_batch_with_eagers_dropout_and_statistics(middle):
    model, data = mlp(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), middle())), batches(8, 8, 8)
    eager, vector = copy.deepcopy(model), trainable(model)
    torch.manual_seed(1)
    result = accumulate(model, F.cross_entropy, data, hessian=vector, gauss_newton=vector, strict=False)
    torch.manual_seed(1)
    assert_close(result.loss, sum(F.cross_entropy(eager(x), y) for x, y in data).detach() / 3)
    assert model[1][0].num_batches_tracked == 3
    assert_close(model[1][0].running_var, eager[1][0].running_var)


def test_new_sizes_vectors_and_calls_compile_nothing_more():
    model = mlp()
    accumulate(model, F.cross_entropy, batches(6, 7), hessian=torch.randn(41))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert accumulate(model, F.cross_entropy, batches(*range(8, 20)), hessian=torch.randn(41)).count == 162


@pytest.mark.parametrize("kind", ["hessian", "gauss_newton"])
def test_a_product_never_holds_the_whole_logits(kind):
    model, data = mlp(classes=1000), batches(512, 512, classes=1000)
    peak = working_bytes(lambda: accumulate(model, F.cross_entropy, data, shard_size=16, **{kind: trainable(model)}))
    assert peak < 512 * 1000 * 8 / 2


def test_sixteen_bit_sums_do_not_stall():
    model, ((x, y),) = mlp().bfloat16(), batches(4)
    once, often = (accumulate(model, F.cross_entropy, [(x.bfloat16(), y)] * times) for times in (1, 300))
    torch.testing.assert_close(often.gradient, once.gradient, rtol=0.01, atol=0)


def test_an_iterable_that_raises_leaves_the_model_as_it_was():
    def failing():
        yield from batches(4, 4)
        raise OSError("the disk went away")

    model = mlp(nn.BatchNorm1d(4))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(OSError, match="disk"):
        accumulate(model, F.cross_entropy, failing())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


BAD_INPUT = {
    "batches is empty": {"batches": iter([])},
    "'mean' or 'sum', not 'none'": {"reduction": "none"},
    "must be a scalar, but has shape \\(4,\\)": {"loss_fn": nn.CrossEntropyLoss(reduction="none")},
    "must be a scalar tensor, not a float": {"loss_fn": lambda output, target: 1.0},
    "shape \\(40,\\), but the trainable parameters have 41": {"hessian": torch.ones(40)},
    "has 1 tensors, but the model has 4": {"gauss_newton": [torch.ones(4, 3)]},
    "part for 0.weight has shape \\(3, 4\\)": {"hessian": [torch.ones(3, 4), *map(torch.ones, (4, (5, 4), 5))]},
    "a pair \\(inputs, target\\)": {"batches": [torch.ones(4, 3)]},
    "not negative": {"count": lambda inputs, target: -1},
    "a count of 0": {"count": lambda inputs, target: 0},
    "no trainable parameters": {"model": nn.Tanh()},
    "unknown option 'hesian'": {"hesian": None},
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input(message):
    with pytest.raises((ValueError, TypeError), match=message):
        accumulate(**{"model": mlp(), "loss_fn": F.cross_entropy, "batches": batches(4), **BAD_INPUT[message]})


def recipes():
    """The functions that the manual defines for other people's optimizers."""
    section = (ROOT / "docs/curvature.md").read_text().partition("## With an existing optimizer")[2]
    names = {"torch": torch, "lowtide": lowtide}
    exec("".join(re.findall(r"^```python\n(.*?)^```$", section, re.DOTALL | re.MULTILINE)), names)
    return names


def test_the_manuals_closure_gives_lbfgs_the_steps_of_one_whole_batch():
    ours, data = mlp(), batches(8, 8)
    ours[0].bias.requires_grad_(False)
    eager, (x, y) = copy.deepcopy(ours), map(torch.cat, zip(*data, strict=True))

    def whole():
        eager.zero_grad()
        (loss := F.cross_entropy(eager(x), y)).backward()
        return loss.detach()

    closures = whole, recipes()["closure_over"](ours, F.cross_entropy, data, executor="aten", strict=True)
    before = whole()
    for model, closure in zip((eager, ours), closures, strict=True):
        torch.optim.LBFGS(trainable(model), max_iter=5, line_search_fn="strong_wolfe").step(closure)
    assert whole() < 0.9 * before
    torch.testing.assert_close(list(ours.parameters()), list(eager.parameters()))


def test_the_manuals_callbacks_give_scipy_the_steps_of_one_whole_batch():
    ours, data = mlp(), batches(8, 8)
    eager, (x, y) = copy.deepcopy(ours), map(torch.cat, zip(*data, strict=True))
    weights = trainable(eager)

    def forward(point):
        vector_to_parameters(torch.tensor(point), weights)
        return F.cross_entropy(output := eager(x), y), output

    def loss_and_gradient(point):
        loss, _ = forward(point)
        return loss.item(), parameters_to_vector(torch.autograd.grad(loss, weights)).numpy()

    def product(point, vector):
        parts = [torch.empty_like(weight) for weight in weights]
        vector_to_parameters(torch.tensor(vector), parts)
        return parameters_to_vector(gauss_newton_product(*forward(point), weights, parts)).numpy()

    callbacks = recipes()["callbacks_over"](ours, F.cross_entropy, data, executor="aten", strict=True)
    start, settings = callbacks["x0"].copy(), {"method": "trust-ncg", "options": {"maxiter": 3}}
    found = scipy.optimize.minimize(**callbacks, **settings)
    wanted = scipy.optimize.minimize(loss_and_gradient, start, jac=True, hessp=product, **settings)
    assert found.fun < 0.9 * loss_and_gradient(start)[0]
    torch.testing.assert_close(found.x, wanted.x)
