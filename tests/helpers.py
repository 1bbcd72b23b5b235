"""One-line checks of a module against eager."""

import torch

import lowtide
from lowtide.measure.compare import assert_same
from lowtide.measure.reference import float64_copy, in_float64, independent_copy, recorded_draws
from lowtide.measure.results import first_loss, snapshot, training_state

SEED = 1234


def assert_same_as_eager(model, *args, upstream=0.37, kwargs=None, **lowtide_options):
    """Check outputs, gradients and buffers under `apply_passes`, and return the `explain` report.

    `model`, `args` and `kwargs` (the call's keywords) are copied, never changed.
    """
    options = {"strict": True, **lowtide_options}
    compiled, args, kwargs = assert_prepared_same_as_eager(
        lambda copy: lowtide.apply_passes(copy, **options), model, args, kwargs or {}, upstream
    )
    return lowtide.explain(compiled, *args, **kwargs)


def assert_prepared_same_as_eager(prepare, model, args, kwargs, upstream):
    """The same check for any `prepare(model)`. Returns the prepared copy and the inputs that it ran on."""
    call = model, args, kwargs
    eager_call, reference_call = independent_copy(call), float64_copy(call)
    with recorded_draws() as draws:
        eager = forward_and_backward(*eager_call, upstream)
    with in_float64(draws):
        reference = forward_and_backward(*reference_call, upstream)
    model, args, kwargs = independent_copy(call)
    model = prepare(model)
    assert_same(forward_and_backward(model, args, kwargs, upstream), eager, reference)
    return model, args, kwargs


def forward_and_backward(model, args, kwargs, upstream):
    torch.manual_seed(SEED)
    output = model(*args, **kwargs)
    loss = first_loss(output)
    if loss.requires_grad:
        loss.backward(upstream * uneven_like(loss))
    owner = model if isinstance(model, torch.nn.Module) else None
    return snapshot({"output": output, **training_state(owner, [*args, kwargs])})


def uneven_like(tensor):
    """1 for a scalar; otherwise weights that differ by element, since all ones would hide a permuted gradient."""
    steps = torch.arange(tensor.numel(), device=tensor.device).reshape(tensor.shape)
    return (1 - steps % 11 / 8).to(tensor.dtype)


def fired(report):
    return {rewrite.rule for rewrite in report.rewrites}
