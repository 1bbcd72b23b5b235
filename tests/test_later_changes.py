"""What is done to a compiled model after its first call takes effect: hooks, copies, patches and ties."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.modules import module as all_modules

from tests.scenarios import assert_plays_like_eager
from tests.training import Net, batch, compilations, compiled


def trained(model):
    model.zero_grad()
    loss = model(*batch())
    loss.backward()
    return loss.detach(), {name: weight.grad for name, weight in model.named_parameters()}


def halved(values):
    return tuple(each if each is None else each / 2 for each in values)


def in_linears(hook):
    return lambda module, *args: hook(*args) if isinstance(module, nn.Linear) else None


HOOKS = {
    "forward": lambda layer: layer.register_forward_hook(lambda _, inputs, output: output / 2),
    "pre": lambda layer: layer.register_forward_pre_hook(lambda _, inputs: halved(inputs)),
    "backward": lambda layer: layer.register_full_backward_hook(lambda _, inputs, outputs: halved(inputs)),
    "backward pre": lambda layer: layer.register_full_backward_pre_hook(lambda _, outputs: halved(outputs)),
    "global forward": lambda _: all_modules.register_module_forward_hook(in_linears(lambda inputs, output: output / 2)),
    "global pre": lambda _: all_modules.register_module_forward_pre_hook(in_linears(halved)),
    "global backward": lambda _: all_modules.register_module_full_backward_pre_hook(in_linears(halved)),
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_acts_from_when_it_is_added_until_it_is_removed(kind):
    def scenario(prepare):
        model = prepare(Net())
        before = trained(model)
        with HOOKS[kind](model.down):
            during = trained(model)
        return before, during, trained(model)

    assert_plays_like_eager(scenario)


def test_a_hook_that_takes_anothers_place_acts():
    def scenario(prepare):
        model, results = prepare(Net()), []
        for factor in (2, 3):
            with model.up.register_forward_hook(lambda _, inputs, output, factor=factor: factor * output):
                results.append(trained(model))
        return results

    assert_plays_like_eager(scenario)


def replace_forward(owner):
    usual = type(owner).forward
    type(owner).forward = lambda self, *args: 2 * usual(self, *args)


def replace_code(model):
    type(model.last).activate.__code__ = (lambda self, x: x.sin()).__code__


def tie(model):
    model.last.weight = model.first.weight


CHANGES = {
    "the class's forward": replace_forward,
    "a part's class's forward": lambda model: replace_forward(model.part),
    "a layer's class's forward": lambda model: replace_forward(model.last),
    "another method": lambda model: setattr(type(model.last), "activate", lambda self, x: x.sin()),
    "a method's code": replace_code,
    "a frozen weight": lambda model: model.first.weight.requires_grad_(False),
    "tied weights": tie,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_calls_takes_effect(name):
    def scenario(prepare):
        class Layer(nn.Linear):
            def forward(self, x):
                return self.activate(super().forward(x))

            def activate(self, x):
                return x.tanh()

        class Part(Net):
            def forward(self, x, y):
                return super().forward(x, y)

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.last, self.part = nn.Linear(32, 32), Layer(32, 32), Part()

            def forward(self, x, y):
                return self.part(self.last(self.first(x)), y)

        model = prepare(Model())
        before = trained(model), trained(model)
        CHANGES[name](model)
        return before, trained(model)

    assert_plays_like_eager(scenario)


def test_a_default_is_filled_in_when_the_code_does_it():
    class Scaled(nn.Module):
        mode = None

        def forward(self, x):
            is_first = getattr(self, "mode", None) is None
            if self.mode is None:
                self.mode = "later"
            return x * (2 if is_first else 3)

    model = Scaled()
    model.mode = None
    compiled(model)
    assert [model(torch.ones(())).item() for _ in range(2)] == [2, 3]


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.part, self.factor = Net(), 1

    def forward(self, x, y):
        return self.factor * self.part(x, y)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_itself_and_is_compiled(duplicate):
    model = compiled(Whole())
    loss, other = model(*batch()), duplicate(model)
    other.factor = 2
    torch.testing.assert_close((model(*batch()), doubled := other(*batch())), (loss, 2 * loss))
    assert type(doubled.grad_fn).__name__ == "LowtideBackward"


def test_a_copy_of_a_module_that_borrows_anothers_forward_still_borrows_it():
    lender, borrower = compiled(Whole()), Whole()
    borrower.forward = lender.forward
    assert copy.copy(borrower).forward is lender.forward


def replica_of(module, factor):
    """As `DataParallel` makes one on each device."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(replica, name, replica_of(child, factor))
    for name, weight in module._parameters.items():
        setattr(replica, name, weight if weight is None else factor * weight)
    return replica


def test_replicas_use_their_own_weights_and_compile_once():
    def scenario(prepare):
        model = prepare(Whole())
        losses = [replica_of(model, factor)(*batch()) for factor in (2, 3, 4)]
        sum(losses).backward()
        return losses, [weight.grad for weight in model.parameters()]

    before = compilations()
    assert_plays_like_eager(scenario)
    assert compilations() - before == 1


def test_a_replicas_forward_can_be_called_directly():
    assert_plays_like_eager(lambda prepare: replica_of(prepare(Whole()), 2).forward(*batch()))


def clone_of(module):
    """As libraries for meta-learning make one."""
    clone = module.__new__(type(module))
    clone.__dict__ = vars(module) | {
        "_parameters": {name: 2 * weight for name, weight in module.named_parameters(recurse=False)},
        "_modules": {name: clone_of(child) for name, child in module.named_children()},
    }
    if isinstance(module, nn.Linear):
        clone._parameters.setdefault("bias", None)
    return clone


@pytest.mark.parametrize("inside_a_step", [False, True])
def test_a_clone_uses_its_own_weights(inside_a_step):
    def scenario(prepare):
        def call(module, x, y):
            return module(x, y)

        model, run = prepare(Whole()), prepare(call) if inside_a_step else call
        return [run(each, *batch()) for each in (model, clone_of(model), clone_of(model).part, model)]

    assert_plays_like_eager(scenario)


def test_lazy_layers_draw_their_weights_in_eagers_order():
    def scenario(prepare):
        model = prepare(nn.Sequential(nn.Dropout(), nn.LazyLinear(4)))
        return [model(torch.ones(3, 5)) for _ in range(2)]

    before = compilations()
    assert_plays_like_eager(scenario)
    assert compilations() - before == 1
