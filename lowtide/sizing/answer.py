"""What `lowtide.fit` returns."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from tabulate import tabulate

from lowtide.units import size_text

LINE = "lowtide.apply_passes(model)"


@dataclass(frozen=True)
class Need:
    """Estimates for a whole step: the bytes on the card at its `peak`, those on the `host`, and its `seconds`."""

    peak: int
    host: int
    seconds: float


@dataclass(frozen=True, repr=False)
class Fit:
    """`usable` is the part of the card's memory that tensors can count on. `hosted` names what lowtide moves off it.

    The largest batch and length each keep the other as it was given. They are None if they could not be worked out.
    """

    card: str
    usable: int
    eager: Need
    checkpointing: Need | None
    lowtide: Need
    hosted: tuple[str, ...]
    largest_batch: int | None
    largest_length: int | None

    @property
    def fits(self) -> bool:
        return self.lowtide.peak <= self.usable

    def to_dict(self) -> dict[str, Any]:
        """The answer in JSON's types."""
        return asdict(self) | {"hosted": list(self.hosted), "fits": self.fits, "line": LINE}

    def __repr__(self) -> str:
        needs = {"eager": self.eager, "checkpointing": self.checkpointing, "lowtide": self.lowtide}
        rows = [
            (name, size_text(x.peak), "yes" if x.peak <= self.usable else "no", size_text(x.host), f"{x.seconds:.3g} s")
            for name, x in needs.items()
            if x
        ]
        lines = [
            f"Estimates for one step on the {self.card}, of whose memory {size_text(self.usable)} can be used:",
            "",
            tabulate(rows, ["", "peak", "fits", "on the host", "time"], disable_numparse=True),
            "",
        ]
        if self.hosted:
            lines.append(f"lowtide keeps these on the host: {', '.join(self.hosted)}.")
        largest = {"batch": self.largest_batch, "length": self.largest_length}
        lines += [
            f"The largest {name} that fits in memory with lowtide: {size:,}" for name, size in largest.items() if size
        ]
        advice = f"Add this before training:\n\n    import lowtide\n    {LINE}"
        return "\n".join([*lines, advice if self.fits else "It does not fit: take a smaller batch, and accumulate."])
