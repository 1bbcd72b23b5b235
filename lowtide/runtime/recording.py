"""What a report is made from: the graphs that ran during one call, or one step of training."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from lowtide.remarks import Refusal, Rewrite, collecting
from lowtide.runtime.steps import Run, Step
from lowtide.runtime.storages import Input


@dataclass
class Recording:
    runs: list[Run] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    remarks: list[Refusal | Rewrite] = field(default_factory=list)  # those that are no plan's

    @classmethod
    def of(cls, step: Step) -> Recording:
        """A step of real training."""
        return cls([replace(run, is_in_job=True) for run in step.runs], [step], list(step.remarks))

    def add(self, step: Step, run: Run) -> None:
        self.runs.append(run)
        if step not in self.steps:
            self.steps.append(step)

    @property
    def refusals(self) -> list[Refusal]:
        captured = (each for run in self.runs for each in run.program.refusals)
        return [*(each for each in self.remarks if isinstance(each, Refusal)), *captured]

    @property
    def budget(self) -> int | None:
        """The lowest budget in bytes of any graph."""
        given = [run.program.options.budget for run in self.runs]
        found = [step.ledger.budget for step in self.steps if step.ledger]
        return min((each for each in (*given, *found) if isinstance(each, int)), default=None)

    @property
    def inputs(self) -> list[Input]:
        """Each storage once."""
        given = [*(each for run in self.runs for each in run.inputs), *(x for step in self.steps for x in step.weights)]
        return list({each.storage: each for each in given}.values())

    @property
    def is_settled(self) -> bool:
        return all(step.ledger.is_settled for step in self.steps if step.ledger)


# Not per thread: on a GPU, the autograd engine calls back from its own.
_open: list[Recording] = []


@contextmanager
def recording() -> Iterator[Recording]:
    _open.append(Recording())
    try:
        with collecting(_open[-1].remarks):
            yield _open[-1]
    finally:
        _open.pop()


def current_recording() -> Recording | None:
    return _open[-1] if _open else None
