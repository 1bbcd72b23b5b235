"""`lowtide calibrate`: times a few kernels, and solves the cost model's formulas for its constants."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lowtide.cost.timing import product_share
from lowtide.measure.meter import Step, seconds
from lowtide.target.calibration import MEASURED
from lowtide.target.devices import target_of
from lowtide.target.machines import Machine, built_in

aten = torch.ops.aten

# The seconds that one call takes.
Stopwatch = Callable[[Step], float]

_ROUNDS, _ROUND_SECONDS = 5, 0.03
# A matmul is made larger until it takes this long.
_LONG_ENOUGH, _LARGEST_MATMUL = 0.02, 8192
# The float32 elements of a tensor that is too large for any cache, if a kernel moves three of them.
_BEYOND_CACHE = 1 << 25
# These take the same Python and the same dispatcher as an ATen call, so they are scaled with its time.
_ON_THE_HOST = ("launch", "generated_launch", "entry", "scalar", "turn", "slicing")


def fastest(call: Step, timed: Stopwatch) -> float:
    """The best of a few rounds, since other programs only ever add time. `timed` times a round."""
    call()
    count = math.ceil(_ROUND_SECONDS / max(timed(call), _ROUND_SECONDS / 10_000))

    def one_round() -> None:
        for _ in range(count):
            call()

    return min(timed(one_round) for _ in range(_ROUNDS)) / count


def calibrate(device: torch.device, stopwatch: Stopwatch | None = None) -> dict[str, float]:
    """The constants that differ from the built-in machine's. The default `stopwatch` reads the wall clock."""
    usual = built_in(target_of(device).gpu)
    bench = _Bench(device, usual, stopwatch or partial(fastest, timed=partial(seconds, device=device)))
    with torch.no_grad():
        bench.measure()
    found = {name: getattr(bench.machine, name) for name in sorted(MEASURED)}
    return {name: float(f"{number:.3g}") for name, number in found.items() if number != getattr(usual, name)}


class _Bench:
    """Each measurement corrects `machine`, and the later ones build on it."""

    def __init__(self, device: torch.device, machine: Machine, stopwatch: Stopwatch) -> None:
        self.machine, self._usual, self._device, self._time = machine, machine, device, stopwatch

    def measure(self) -> None:
        self._host()
        self._memory()
        self._matmuls()
        if self.machine.is_asynchronous:
            self._link()
        else:
            self._elements()
            self._packing()
        self._attention_and_convolution()

    def _set(self, **constants: float) -> None:
        self.machine = replace(self.machine, **constants)  # type: ignore[arg-type]

    def _ones(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.ones(shape, dtype=dtype, device=self._device)

    def _host(self) -> None:
        """The model does not count views, so a call's time includes one."""
        x = self._ones(16)
        scale = self._time(lambda: aten.mul.Tensor(aten.view.default(x, [16]), x)) / self._usual.launch
        self._set(**{name: scale * getattr(self._usual, name) for name in _ON_THE_HOST})

    def _memory(self) -> None:
        def adding(elements: int) -> tuple[float, Step]:
            a, b, out = (self._ones(elements) for _ in range(3))
            return self._time(lambda: torch.add(a, b, out=out)), lambda: a + b

        cached = self.machine.cache // 24
        self._set(cache_bandwidth=12 * cached / adding(cached)[0])
        in_place, allocating = adding(_BEYOND_CACHE)
        self._set(bandwidth=12 * _BEYOND_CACHE / in_place)
        self._set(cache_bandwidth=max(self.machine.cache_bandwidth, self.machine.bandwidth))
        if not self.machine.is_asynchronous:
            self._set(mapping_bandwidth=4 * _BEYOND_CACHE / _beyond(self._time(allocating), in_place))

    def _matmuls(self) -> None:
        self._set(float16_flops=self._flops(torch.float16), bfloat16_flops=self._flops(torch.bfloat16))
        switch = torch.backends.cuda.matmul
        before = switch.fp32_precision
        try:
            switch.fp32_precision = "ieee"
            self._set(float32_flops=self._flops(torch.float32))
            if self.machine.is_asynchronous:
                switch.fp32_precision = "tf32"
                self._set(tf32_flops=self._flops(torch.float32))
        finally:
            switch.fp32_precision = before
        # Simple ops hide behind their traffic unless many are fused, so they are scaled with the matmuls.
        scale = self._usual.float32_flops / self.machine.float32_flops
        self._set(**{name: scale * getattr(self._usual, name) for name in ("element", "transcendental", "draw")})

    def _flops(self, dtype: torch.dtype) -> float:
        size = 128
        while (taken := self._matmul(size, size, size, dtype)) < _LONG_ENOUGH and size < _LARGEST_MATMUL:
            size *= 2
        return 2 * size**3 / taken / product_share(1, size, size, size, self.machine)

    def _matmul(self, rows: int, depth: int, columns: int, dtype: torch.dtype = torch.float32) -> float:
        """The seconds of a linear layer."""
        x, weight = self._ones(rows, depth, dtype=dtype), self._ones(columns, depth, dtype=dtype)
        out = self._ones(rows, columns, dtype=dtype)
        return self._time(lambda: torch.mm(x, weight.T, out=out))

    def _packing(self) -> None:
        """What a CPU's matmul takes besides its arithmetic: to start, and to copy a large weight into tiles."""

        def overhead(rows: int, depth: int, columns: int) -> float:
            rate = self.machine.float32_flops * product_share(1, rows, depth, columns, self.machine)
            return _beyond(self._matmul(rows, depth, columns), 2 * rows * depth * columns / rate)

        rows, depth, columns = 32, 512, 16384
        moved = 4 * (rows * depth + depth * columns + rows * columns)
        self._set(heavy_traffic=overhead(rows, depth, columns) * self.machine.bandwidth / moved)
        self._set(heavy_launch=overhead(64, 64, 64))

    def _elements(self) -> None:
        elements = self.machine.cache // 16
        x, out = self._ones(elements), self._ones(elements)
        traffic = 8 * elements / self.machine.cache_bandwidth
        generator, mask = torch.Generator(self._device), x > 0
        self._set(
            transcendental=_beyond(self._time(lambda: torch.exp(x, out=out)), traffic) / elements,
            unvectorised=_beyond(self._time(lambda: torch.where(mask, x, x, out=out)), traffic) / elements,
            draw=self._time(lambda: out.bernoulli_(0.9, generator=generator)) / elements,
        )

    def _link(self) -> None:
        home, x = torch.ones(_BEYOND_CACHE, pin_memory=True), self._ones(_BEYOND_CACHE)
        copies = (partial(target.copy_, source, non_blocking=True) for target, source in ((home, x), (x, home)))
        self._set(link=home.nbytes / max(map(self._time, copies)))

    def _attention_and_convolution(self) -> None:
        dtype, batch = (torch.float16, 32) if self.machine.is_asynchronous else (torch.float32, 1)
        rate = self.machine.flops(dtype)
        heads = self._ones(batch, 8, 1024, 64, dtype=dtype)
        taken = self._time(lambda: F.scaled_dot_product_attention(heads, heads, heads))
        self._set(attention_share=4 * heads.numel() * 1024 / taken / rate)
        images, weight = self._ones(4 * batch, 128, 32, 32, dtype=dtype), self._ones(128, 128, 3, 3, dtype=dtype)
        taken = self._time(lambda: F.conv2d(images, weight, padding=1))
        self._set(convolution_share=2 * images.numel() * 128 * 9 / taken / rate)


def _beyond(taken: float, known: float) -> float:
    """What is left of a time without its known part. Noise must not make that nothing."""
    return max(taken - known, taken / 20)
