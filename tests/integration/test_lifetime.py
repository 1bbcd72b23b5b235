"""Long runs, deleted models, and several compiled models in one process."""

import gc
import weakref

import pytest
import torch
from torch._dynamo import config
from torch._inductor import config as inductor_config

import lowtide
from lowtide.compat.allocations import cpu_allocations
from lowtide.measure.meter import working_bytes
from tests.integration.common import TiedModel, assert_trains_like_eager, batches, with_aten, with_inductor


def stepper(model, prepare, *, whole):
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

    def step(tokens, targets):
        loss, logits = model(tokens, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return loss.detach(), logits.detach()

    if whole:
        return prepare(step)
    prepare(model)
    return step


def live_objects():
    gc.collect()
    return len(gc.get_objects())


@pytest.mark.parametrize("whole", [False, True], ids=["model", "step"])
def test_a_thousand_steps_leak_nothing(whole):
    step = stepper(TiedModel(), lambda target: with_aten(target, shard_size=6), whole=whole)
    batch = [tokens[:, :16].clone() for tokens in batches(1, rows=1)[0]]

    def steps(count):
        for _ in range(count):
            step(*batch)

    steps(10)
    objects, peak = live_objects(), working_bytes(lambda: steps(1))
    steps(1000)
    assert live_objects() - objects < 100
    gc.disable()  # a cycle that holds tensors is a leak too, until a collection comes
    try:
        assert sum(cpu_allocations(lambda: steps(5), lambda: steps(1))) == 0
    finally:
        gc.enable()
    assert working_bytes(lambda: steps(1)) == peak


@pytest.mark.parametrize(
    ("prepare", "whole"),
    [(with_aten, False), (with_aten, True), (with_inductor, False)],
    ids=["model", "step", "model-inductor"],
)
def test_a_deleted_model_frees_its_memory(prepare, whole):
    model, (batch,) = TiedModel(), batches(1)
    step = stepper(model, prepare, whole=whole)
    step(*batch)
    step(*batch)
    lowtide.explain(step if whole else model, *batch)
    watched = {name: weakref.ref(x.untyped_storage()) for name, x in [*model.named_parameters(), ("input", batch[0])]}
    del model, step, batch
    gc.collect()
    assert [name for name, storage in watched.items() if storage() is not None] == []


def test_two_models_and_a_plain_torch_compile_take_turns():
    graphs = []

    def plain_backend(module, inputs):
        graphs.append(module)
        return module.forward

    def train(models, prepare):
        lean, roomy, plain = models
        if prepare is with_aten:
            prepare(lean, shard_size=50)
            prepare(roomy, disable=["shard", "recompute", "defer_output"])
            plain = torch.compile(plain, backend=plain_backend)
        losses = []
        for batch in batches(3):
            # All the forwards come before any backward, which runs in another order.
            losses.append(torch.stack([model(*batch)[0] for model in (lean, plain, roomy)]))
            losses[-1].sum().backward()
        if prepare is with_aten:
            fired = [{each.rule for each in lowtide.explain(model, *batch).rewrites} for model in (lean, roomy)]
            assert ["shard" in rules for rules in fired] == [True, False]
            assert type(plain(*batch)[1]) is torch.Tensor
        return [torch.stack(losses), [weight.grad for weight in models.parameters()]], lambda: None

    settings = config.get_config_copy(), inductor_config.get_config_copy()
    assert_trains_like_eager(lambda: torch.nn.ModuleList(TiedModel(dropout=0.1) for _ in range(3)), train)
    assert len(graphs) == 1
    assert (config.get_config_copy(), inductor_config.get_config_copy()) == settings


def test_a_plain_torch_compile_traces_a_step_as_it_did_before():
    def graphs_of_a_step():
        torch.compiler.reset()
        graphs = []

        def backend(module, inputs):
            graphs.append([str(node.target) for node in module.graph.nodes])
            return module.forward

        stepper(TiedModel(), torch.compile(backend=backend), whole=True)(*batches(1)[0])
        return graphs

    before = graphs_of_a_step()
    stepper(TiedModel(), with_aten, whole=True)(*batches(1)[0])
    assert len(before) > 1
    assert graphs_of_a_step() == before
