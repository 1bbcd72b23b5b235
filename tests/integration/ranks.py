"""What each process runs for test_distributed.py: deep models, each trained beside an eager twin."""

import signal
import warnings
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.measure.meter import MIB, working_bytes
from lowtide.runtime.steps import training_steps
from tests.integration.common import loss_of, unchanged, with_aten, with_inductor

WIDTH, VOCAB, LAYERS = 48, 1200, 6
leanest = partial(with_aten, budget="min")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(8 * WIDTH, WIDTH)

    def forward(self, hidden, mask):
        heads = self.mix(self.norm(hidden)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        hidden = hidden + F.scaled_dot_product_attention(*heads.unbind(), mask).transpose(1, 2).flatten(2)
        return hidden + self.down(F.gelu(self.up(hidden)))


class Model(nn.Module):
    """The loop over the layers is in the same function as the loss. Without `with_loss`, it returns the logits."""

    checkpoints = False

    def __init__(self, layers=LAYERS):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, tokens, with_loss=True):
        hidden, places = self.embedding(tokens), torch.arange(tokens.shape[1])
        mask = (places[:, None] >= places) & ((tokens > 100) | (places == 0))[:, None, None]
        for layer in self.layers:
            hidden = checkpoint(layer, hidden, mask, use_reentrant=False) if self.checkpoints else layer(hidden, mask)
        logits = self.head(hidden)
        return loss_of(logits, tokens.roll(1)) if with_loss else logits


class Convolutions(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(12)))

    def forward(self, images):
        return super().forward(images).square().mean()


def batch(number, rows=8, length=96, rank=None):
    seed = 100 * number + (dist.get_rank() if rank is None else rank)
    return torch.randint(VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))


def uneven(number):
    """Another shape on each rank and at each step."""
    return batch(number, rows=9 - 3 * (dist.get_rank() % 2), length=96 - 8 * (number % 2))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


def changes(model):
    """What training has added to each weight."""
    module = getattr(model, "module", model)
    pairs = zip(module.parameters(), Model(len(module.layers)).parameters(), strict=True)
    return [(x.full_tensor() if isinstance(x, DTensor) else x).detach() - start for x, start in pairs]


def assert_same_weights(model, eager, tolerance=1e-4):
    for ours, theirs in zip(changes(model), changes(eager), strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def train(model, optimizer, data, loss=lambda model, tokens: model(tokens)):
    for tokens in data:
        loss(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def peak_of(model, loss=lambda model, tokens: model(tokens)):
    return working_bytes(lambda: (loss(model, batch(0)).backward(), model.zero_grad()))


def held_by(model):
    return sum(weight.to_local().nbytes for weight in model.parameters())


def replicated(prepare):
    return DistributedDataParallel(prepare(Model()), bucket_cap_mb=0.1)


def sharded(prepare, mesh=None, *, head=False, **settings):
    model, mesh = prepare(Model()), mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.layers, *[model.head] * head, model):
        fully_shard(part, mesh=mesh, **settings)
    return model


def loss_outside(model, tokens):
    return loss_of(model(tokens, with_loss=False), tokens.roll(1))


def ddp_hooks_agree_whatever_the_plans(prepare=with_aten):
    """Each hook holds a collective of its weight's size, which fails or hangs if the ranks' orders differ."""

    def trained(prepare):
        model, order = replicated(prepare), []
        for name, weight in model.named_parameters():
            weight.register_hook(lambda g, name=name: order.append(name) or dist.all_reduce(g.clone()))
        return train(model, sgd(model), map(uneven, range(3))), order

    model, order = trained(partial(prepare, budget=("min", "1GiB")[dist.get_rank() % 2]))
    dist.all_gather_object(plans := [None] * dist.get_world_size(), {x.rule for x in lowtide.explain().rewrites})
    assert plans[0] != plans[1]
    eager, eager_order = trained(unchanged)
    dist.all_gather_object(orders := [None] * dist.get_world_size(), order)
    assert all(each == order for each in orders)
    assert sorted(order) == sorted(eager_order)
    assert_same_weights(model, eager)


def ddp_reduces_during_the_last_part():
    def loss(model, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            return model(tokens)

    model = replicated(leanest)
    train(model, sgd(model), [batch(number, rows=16) for number in range(2)], loss)
    with torch.profiler.profile() as profile:
        loss(model, batch(2, rows=16)).backward()
    names = [each.name for each in sorted(profile.events(), key=lambda each: each.time_range.start)]
    after_first_bucket = names[names.index("c10d::allreduce_") :]
    assert sum(name.endswith("flash_attention_for_cpu_backward") for name in after_first_bucket) >= LAYERS
    assert "parts" in {each.rule for each in lowtide.explain().rewrites}


def ddp_accumulates_in_mixed_precision():
    def trained(prepare):
        model = replicated(prepare)
        optimizer = sgd(model)
        for number in range(4):
            with nullcontext() if number % 2 else model.no_sync():
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(batch(number))
                loss.backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
        return model

    assert_same_weights(trained(leanest), trained(unchanged), tolerance=0.03)


def ddp_with_a_rank_that_runs_out_of_batches():
    def trained(prepare):
        model = replicated(prepare)
        with model.join():
            return train(model, sgd(model), map(batch, range(3 - dist.get_rank() % 2)))

    assert_same_weights(trained(with_aten), trained(unchanged))


def ddp_with_the_loss_outside():
    models = [replicated(prepare) for prepare in (leanest, unchanged)]
    assert_same_weights(*(train(each, sgd(each), map(batch, range(3)), loss_outside) for each in models))
    assert 4 * peak_of(models[0], loss_outside) < peak_of(models[1], loss_outside)


def ddp_step_updates_each_bucket():
    """Clipping must wait. Here it changes nothing, and only the odd ranks do it."""

    def trained(prepare, clips):
        model = replicated(unchanged)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)

        def step(tokens):
            model(tokens).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad(set_to_none=True)

        def clipping_step(tokens):
            model(tokens).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1e9)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

        run = prepare(clipping_step if clips else step)
        for number in range(3):
            run(batch(number, rows=1, length=8))
        return model, working_bytes(partial(run, batch(3, rows=1, length=8)))

    clips = dist.get_rank() % 2 == 1
    model, peak = trained(with_aten, clips)
    details = [each.detail for each in lowtide.explain().rewrites]
    assert_same_weights(model, trained(unchanged, clips)[0], tolerance=1e-3)
    assert any("buckets" in each for each in details) != clips
    assert (peak < sum(weight.nbytes for weight in model.parameters()) / 2) != clips
    assert all(weight.grad is None for weight in model.parameters())


def step_of(model, optimizer):
    def step(images):
        model(images).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ddp_step_with_weights_in_another_layout():
    def trained(prepare):
        torch.manual_seed(0)
        model = DistributedDataParallel(Convolutions().to(memory_format=torch.channels_last), bucket_cap_mb=0.001)
        optimizer = sgd(model)
        step = prepare(step_of(model, optimizer))
        for number in range(3):
            step(batch(number, 8, 64).view(2, 4, 8, 8) / VOCAB)
        return model.state_dict()

    ours = trained(with_aten)
    assert any("buckets" in each.detail for each in lowtide.explain().rewrites)
    torch.testing.assert_close(ours, trained(unchanged))


def ddp_step_leaves_a_weight_that_is_still_read_and_takes_a_late_hook():
    class Peeking(Convolutions):
        @torch.compiler.disable
        def peek(self, images):
            return F.conv2d(self[0](images), self[-1].weight.data, padding=1)

        def forward(self, images):
            return super().forward(self.peek(images)) * 100

    def counting(calls, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    def trained(prepare):
        torch.manual_seed(0)
        model, calls = DistributedDataParallel(Peeking(), bucket_cap_mb=0.001), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        step = prepare(step_of(model, optimizer))
        for number in range(4):
            if number == 3:
                model.register_comm_hook(calls, counting)
            step(batch(number, 8, 64).view(2, 4, 8, 8) / VOCAB)
        return model.state_dict(), calls

    torch.testing.assert_close(trained(with_aten), trained(unchanged))


def ddp_step_waits_for_a_checkpoint_that_reads_a_weight():
    class Peeking(Convolutions):
        @torch.compiler.disable
        def peek(self, images):
            def layer(hidden):
                return F.conv2d(hidden, self[-1].weight.detach(), padding=1).tanh()

            return checkpoint(layer, self[0](images), use_reentrant=self.is_reentrant)

        def forward(self, images):
            return super().forward(self.peek(images)) * 100

    def trained(prepare, is_reentrant):
        torch.manual_seed(0)
        Peeking.is_reentrant = is_reentrant
        model = DistributedDataParallel(Peeking(), bucket_cap_mb=0.001)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        step = prepare(step_of(model, optimizer))
        for number in range(3):
            step(batch(number, 8, 64).view(2, 4, 8, 8) / VOCAB)
        return model.state_dict()

    for is_reentrant in (False, True):
        ours = trained(with_aten, is_reentrant)
        assert any("may read any weight" in each.reason for each in lowtide.explain().refusals)
        torch.testing.assert_close(ours, trained(unchanged, is_reentrant))


def ddp_step_finishes_before_a_signal_is_handled():
    def trained(prepare, number):
        torch.manual_seed(0)
        model = DistributedDataParallel(Convolutions(), bucket_cap_mb=0.001)
        optimizer, images = sgd(model), batch(0, 8, 64).view(2, 4, 8, 8) / VOCAB
        step = prepare(step_of(model, optimizer))
        for _ in range(2):
            step(images)
        model.module[0].weight.register_hook(lambda _: number and signal.raise_signal(number))
        with pytest.raises(KeyboardInterrupt) if number else nullcontext():
            step(images)
        return model.state_dict(), optimizer.state_dict()["state"], [weight.grad for weight in model.parameters()]

    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.testing.assert_close(trained(with_aten, signal.SIGINT), trained(unchanged, None))


def ddp_with_a_table_that_changes_before_backward():
    def loss(model, tokens):
        value = model(tokens)
        model.module.embedding.weight.data.mul_(0.5)
        return value

    model, eager = replicated(leanest), replicated(unchanged)
    assert_same_weights(*(train(each, sgd(each), map(batch, range(2)), loss) for each in (model, eager)))
    assert not [each for each in lowtide.explain().refusals if "arrive together" in each.reason]


def tensor_parallel_views_are_returned():
    rows = distribute_tensor(batch(0, rank=0).float(), init_device_mesh("cpu", (dist.get_world_size(),)))
    with pytest.warns(lowtide.LowtideWarning, match="subclass that is a view"):
        doubled, flipped = with_aten(lambda rows: (rows.mul_(2), rows.t()))(rows)
    torch.testing.assert_close((doubled.full_tensor().t(), flipped.full_tensor()), 2 * (2.0 * batch(0, rank=0).t(),))


def fsdp_plans_the_stack(prepare=leanest):
    def gathers_of(model):
        gather = _fsdp_param_group.foreach_all_gather
        with mock.patch.object(_fsdp_param_group, "foreach_all_gather", wraps=gather) as counted:
            model(batch(0)).backward()
        model.zero_grad()
        return counted.call_count

    with warnings.catch_warnings():
        warnings.simplefilter("error", lowtide.LowtideWarning)
        model, eager = sharded(prepare), sharded(unchanged)
        assert_same_weights(*(train(each, sgd(each), map(batch, range(2))) for each in (model, eager)))
    layers = [run for run in training_steps()[0].runs if run.program.callers.calls > 1]
    assert (len(layers), len({run.runner for run in layers})) == (LAYERS, 1)
    assert 0.7 < lowtide.explain().peak_after / (held_by(model) + peak_of(model)) < 1.3
    eager.checkpoints = True
    assert gathers_of(model) == gathers_of(eager)
    assert 2 * peak_of(model) < peak_of(eager)


def fsdp_with_transformers():
    """Its rotary table is wide, its mask is dropped only outside a trace, and its cache makes the layers differ."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 1}
    model = with_aten(LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, use_cache=False, **sizes)), budget="1GiB")
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    tokens = batch(0, rows=1, length=2048)
    model(tokens, labels=tokens).loss.backward()
    layers = [run for run in training_steps()[0].runs if run.program.calls > 1]
    assert (len(layers), len({run.runner for run in layers})) == (4, 1)
    assert all(value.dtype is not torch.bool for value in layers[0].plan.graph.inputs)
    with pytest.warns(lowtide.LowtideWarning, match="use_cache=False"):
        model(tokens[:, :8], labels=tokens[:, :8], use_cache=True).loss.backward()


def fsdp_keeps_the_layers_inputs_on_the_host():
    model, eager = sharded(partial(leanest, offload="activations")), sharded(unchanged)
    assert_same_weights(*(train(each, sgd(each), map(uneven, range(2))) for each in (model, eager)))
    layer = next(run for run in training_steps()[0].runs if run.program.calls > 1)
    assert all(x.rank != 3 or x not in layer.plan.graph.inputs for x in layer.runner.halves.saved)
    assert "offload" in {each.rule for each in layer.plan.rewrites}


def fsdp_keeps_one_budget():
    for budget in (9 * MIB, 16 * MIB):
        torch.compiler.reset()
        model = sharded(partial(with_aten, budget=budget))
        optimizer = sgd(model)
        held = held_by(model)
        first = working_bytes(partial(train, model, optimizer, [batch(0)]), settle=False)
        later = working_bytes(partial(train, model, optimizer, [batch(1)]))
        assert held + first <= budget
        assert budget / 2 < 2 * held + later <= budget


def fsdp_accumulates_uneven_batches_in_mixed_precision():
    def trained(prepare):
        model = sharded(prepare, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        optimizer = sgd(model)
        for number in range(4):
            model.set_requires_gradient_sync(number % 2 == 1)
            model(uneven(number)).backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
        return model

    assert_same_weights(trained(leanest), trained(unchanged), tolerance=0.05)


def fsdp_with_a_head_of_its_own_and_the_loss_outside():
    models = [sharded(prepare, head=True) for prepare in (leanest, unchanged)]
    assert_same_weights(*(train(each, sgd(each), map(batch, range(3)), loss_outside) for each in models))
    assert 4 * peak_of(models[0], loss_outside) < peak_of(models[1], loss_outside)


def fsdp_resumes_from_a_distributed_checkpoint():
    saved, resumed, eager = sharded(with_aten), sharded(with_aten), sharded(unchanged)
    optimizer, fresh = sgd(saved), sgd(resumed)
    train(saved, optimizer, map(batch, range(2)))
    dcp.save(state_of(saved, optimizer), checkpoint_id="checkpoint")
    dcp.load(state := state_of(resumed, fresh), checkpoint_id="checkpoint")
    set_state_dict(resumed, fresh, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_same_weights(train(resumed, fresh, [batch(2)]), train(eager, sgd(eager), map(batch, range(3))))


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def split(model, mesh, head):
    styles = {"layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel(), "head": head}
    return parallelize_module(model, mesh, styles)


def tensor_parallel(prepare=leanest):
    """The head stays split by vocabulary. One rank plans for speed, and the last batch is shorter."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    prepare = partial(prepare, budget="1GiB" if dist.get_rank() == 1 else "min")
    models = [each(split(Model(3), mesh, ColwiseParallel(use_local_output=False))) for each in (prepare, unchanged)]
    data = [batch(0, rank=0), batch(1, length=80, rank=0)]
    with loss_parallel():
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.2, foreach=False) for each in models]
        assert_same_weights(*map(partial(train, data=data), models, optimizers))
        ours, theirs = map(peak_of, models)
    assert dist.get_rank() == 1 or 3 * ours < theirs


def tensor_parallel_whole_step():
    def trained(prepare):
        model = split(Model(2), mesh, ColwiseParallel(output_layouts=Replicate()))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, foreach=False)
        step = prepare(lambda tokens: train(model, optimizer, [tokens]) and None)
        for number in range(3):
            step(batch(number, rank=0))
        return model

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    assert_same_weights(trained(leanest), trained(unchanged))


def tensor_parallel_inside_fsdp():
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
    head = partial(ColwiseParallel, output_layouts=Replicate())
    models = [
        sharded(lambda x, each=each: each(split(x, mesh["tensor"], head())), mesh["data"])
        for each in (leanest, unchanged)
    ]
    data = [batch(number, rank=mesh.get_local_rank("data")) for number in range(2)]
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.2, foreach=False) for each in models]
    assert_same_weights(*map(partial(train, data=data), models, optimizers))


def a_rank_that_cannot_compile_runs_eagerly_beside_the_others():
    failing = mock.patch("lowtide.capture.backend._compile", side_effect=KeyError("planted"))
    model, eager = replicated(partial(leanest, strict=False)), replicated(unchanged)
    if dist.get_rank() == 1:
        with failing, pytest.warns(lowtide.LowtideWarning, match="on rank 1 of .*planted"):
            train(model, sgd(model), map(batch, range(3)))
    else:
        train(model, sgd(model), map(batch, range(3)))
    assert_same_weights(model, train(eager, sgd(eager), map(batch, range(3))))


def a_rank_over_its_budget_raises_and_the_others_time_out():
    is_short = dist.get_rank() == 1
    model = with_aten(Model(1), budget="64KiB" if is_short else "1GiB")
    model = DistributedDataParallel(model, process_group=(group := dist.new_group()))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
    error, text = (lowtide.BudgetError, "on rank 1 of .* cannot be met") if is_short else (RuntimeError, "Timed out")
    with pytest.raises(error, match=text):
        model(batch(0)).backward()
    dist.barrier()


SCENARIOS = {
    each.__name__: each
    for each in (
        ddp_hooks_agree_whatever_the_plans,
        ddp_reduces_during_the_last_part,
        ddp_accumulates_in_mixed_precision,
        ddp_with_a_rank_that_runs_out_of_batches,
        ddp_with_the_loss_outside,
        ddp_step_updates_each_bucket,
        ddp_step_with_weights_in_another_layout,
        ddp_step_leaves_a_weight_that_is_still_read_and_takes_a_late_hook,
        ddp_step_waits_for_a_checkpoint_that_reads_a_weight,
        ddp_step_finishes_before_a_signal_is_handled,
        ddp_with_a_table_that_changes_before_backward,
        tensor_parallel_views_are_returned,
        fsdp_plans_the_stack,
        fsdp_with_transformers,
        fsdp_keeps_the_layers_inputs_on_the_host,
        fsdp_keeps_one_budget,
        fsdp_accumulates_uneven_batches_in_mixed_precision,
        fsdp_with_a_head_of_its_own_and_the_loss_outside,
        fsdp_resumes_from_a_distributed_checkpoint,
        tensor_parallel,
        tensor_parallel_whole_step,
        tensor_parallel_inside_fsdp,
        a_rank_that_cannot_compile_runs_eagerly_beside_the_others,
        a_rank_over_its_budget_raises_and_the_others_time_out,
    )
} | {
    "ddp_in_generated_code": partial(ddp_hooks_agree_whatever_the_plans, with_inductor),
    "fsdp_in_generated_code": partial(fsdp_plans_the_stack, partial(with_inductor, budget="min")),
    "tensor_parallel_in_generated_code": partial(tensor_parallel, with_inductor),
}
