"""Every first-order optimizer of pytorch-optimizer, under a schedule: eager's results, few graphs, no more memory.

With `-s`, it prints a row for each, and the totals that docs/optimizers.md gives.
"""

from collections import Counter

import numpy as np
import pytest
import pytorch_optimizer
import torch
from torch import nn

import lowtide
from lowtide.measure.meter import working_bytes
from lowtide.measure.results import snapshot
from tests.training import compilations, compiled, reasons

STEPS = 12
LEFT_OUT = {
    *("AdaHessian", "SophiaH"),  # second order
    *("LOMO", "AdaLOMO"),  # they update in backward's hooks, and have no step
    *("DeMo", "DistributedMuon"),  # they need a process group
    *("BSAM", "SSAM"),  # they take two gradients a step
}
KINDS = {
    kind.__name__: kind
    for kind in map(pytorch_optimizer.load_optimizer, pytorch_optimizer.get_supported_optimizers())
    if kind.__name__ not in LEFT_OUT and kind.__module__.startswith("pytorch_optimizer")
}
# These orthogonalise in bfloat16, where one rounding is 0.4%.
IN_BFLOAT16 = {"AdaGO", "AdaMuon", "Muon", "MuonClip", "NorMuon", "SCION", "SCIONLight"}
# Single numbers, such as a norm, may differ by this many bytes.
SLACK = 1024


def make(name, model):
    kind, weights = KINDS[name], list(model.parameters())
    if name in ("AdaGO", "AdaMuon", "Muon", "MuonClip", "NorMuon"):
        return kind([{"params": [each], "use_muon": each.ndim == 2} for each in weights], lr=1e-2)
    if name == "FOCUS":  # by default, its first step takes the sign of a rounding error
        return kind(weights, weight_decay=0.1, lr=1e-2)
    if name == "Ranger21":
        return kind(weights, num_iterations=100, lr=1e-2)
    return kind(model if name == "AdamMini" else weights, lr=1e-2)


def trained(name, prepare):
    """The weights' movement and the state, the graphs after each step, the peak, and the optimizer."""
    torch.manual_seed(0)
    np.random.seed(0)
    sizes = (16, 32) if name == "Kron" else (96, 192)  # its einsum takes the square of a weight's size
    model = nn.Linear(*sizes, bias=name != "SpectralSphere")
    start, optimizer = snapshot(dict(model.named_parameters())), prepare(make(name, model))
    getattr(optimizer, "train", lambda: None)()
    has_rate = "lr" in optimizer.param_groups[0]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30) if has_rate else None
    closures = [lambda: 1.0] if name == "AliG" else []
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight)

    def step():
        for weight in model.parameters():
            weight.grad.normal_(0.1)
        optimizer.step(*closures)
        if schedule:
            schedule.step()

    before, graphs = compilations(), []
    for _ in range(STEPS):
        step()
        graphs.append(compilations() - before)
    moved = {key: weight.detach() - start[key] for key, weight in model.named_parameters()}
    results = snapshot({"moved": moved, "optimizer": optimizer.state_dict()})
    return results, graphs, working_bytes(step), lambda: lowtide.explain(optimizer, *closures)


def differences(results, expected, tolerance):
    """By norm, since an update that takes a sign may flip an element for a rounding."""
    assert results.keys() == expected.keys()
    for key, wanted in expected.items():
        if isinstance(wanted, torch.Tensor | float):
            got, wanted = (torch.as_tensor(each).double().nan_to_num(0, 0, 0) for each in (results[key], wanted))
            if not (got - wanted).norm() <= tolerance * wanted.norm():
                yield key, float((got - wanted).norm() / wanted.norm())
        elif results[key] != wanted:
            yield key, results[key]


@pytest.fixture(scope="module")
def totals():
    counts = Counter()
    yield counts
    print("", *(f"{what}: {count}" for what, count in sorted(counts.items())), sep="\n")


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.filterwarnings("error::lowtide.LowtideWarning")
def test_it_trains_like_eager(name, totals):
    expected, _, eager, _ = trained(name, lambda optimizer: optimizer)
    results, graphs, peak, explain = trained(name, compiled)
    form = "in stretches" if "in stretches" in reasons(explain(), "capture") else "one graph"
    late = graphs[-1] - graphs[1]
    print(f"\n{name}: {form}, {graphs[-1]} graphs, {late} after the second step; {peak} bytes against {eager}")
    totals.update([form, f"{form}, {graphs[-1]} graphs", f"{form}, {late} late"])
    totals[f"{form}, {'less' if peak < eager - SLACK else 'the same'} memory"] += 1
    assert not dict(differences(results, expected, 1e-2 if name in IN_BFLOAT16 else 1e-3))
    assert late <= 2
    assert peak <= eager + SLACK
