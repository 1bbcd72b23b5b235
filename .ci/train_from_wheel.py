"""Train through an installed lowtide by both of its entrances, and compare with eager."""

import copy
import importlib
import pkgutil
import sys
from pathlib import Path

import torch
import torch.nn.functional as F


class Head(torch.nn.Linear):
    def forward(self, hidden, target):
        return F.cross_entropy(super().forward(hidden), target)


def weight_change(model, prepare):
    torch.compiler.reset()
    torch.manual_seed(0)
    trained = copy.deepcopy(model)
    prepare(trained)(torch.randn(1000, 32), torch.randint(4000, (1000,))).backward()
    torch.optim.SGD(trained.parameters(), lr=100).step()
    return (trained.weight - model.weight).detach()


def through_backend(model):
    return torch.compile(model, backend="lowtide", options={"strict": True})


def through_apply_passes(model):
    import lowtide  # not before: torch must find the backend by its entry point alone

    return lowtide.apply_passes(model, strict=True)


def main():
    model = Head(32, 4000)
    expected = weight_change(model, lambda eager: eager)
    for prepare in (through_backend, through_apply_passes):
        error = (weight_change(model, prepare) - expected).norm() / expected.norm()
        assert error < 1e-5, f"{prepare.__name__}: the update is off by {error:.1e}"
        print(f"{prepare.__name__}: the update is eager's")

    package = sys.modules["lowtide"]
    assert Path(package.__file__).is_relative_to(sys.prefix), f"{package.__file__} is not the installed copy"
    for module in pkgutil.walk_packages(package.__path__, "lowtide."):
        if not module.name.startswith("lowtide.integrations."):  # each needs its library, which is not installed
            importlib.import_module(module.name)


if __name__ == "__main__":
    main()
