"""The one line that says what became of the first steps of training."""

from __future__ import annotations

import os
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import distributed
from torch.optim import Optimizer

from lowtide.capture.module import applied
from lowtide.compat.collectives import is_distributed
from lowtide.compat.symbolic import undisturbed
from lowtide.errors import survive
from lowtide.hosting.host_memory import resident_bytes
from lowtide.lazy.unseen import APPLY_THERE_TOO
from lowtide.options import Options
from lowtide.progress import say
from lowtide.remarks import Refusal, take_recent
from lowtide.report.report import Report, optimizers_of
from lowtide.report.step import KINDS
from lowtide.runtime import optimizers, steps
from lowtide.runtime.recording import Recording
from lowtide.runtime.repeat import STREAMED
from lowtide.runtime.watermark import Measured, Watermark
from lowtide.units import size_text

# The first step has no optimizer state, and under a budget it does not know its later graphs.
_REPORTED_STEP = 2
# A saving under this share of the peak is none. If what no rewrite can free is over the second, that is the reason.
_NOTHING, _FIXED = 0.03, 0.8
_COUNTED = ("weights", "state", "inputs", "gradients")
# Refusals by these rules are the likeliest reasons, in this order.
_SUSPECTS = ("record_output", "passes", "shard", "capture", "parts", "recompute", "stream")

# Under gradient accumulation the line waits for two updates, but for no more batches than this.
_MOST_BATCHES = 256


@dataclass
class _Training:
    steps: int = 0
    accumulates: bool = False
    is_reported: bool = False
    watermark: Watermark | None = None


_trainings: WeakKeyDictionary[object, _Training] = WeakKeyDictionary()


def listen() -> None:
    steps.run_listeners.append(_before_run)
    steps.listeners.append(_after_step)
    optimizers.listeners.append(_after_update)


def _before_run(run: steps.Run, _: object) -> None:
    if run.has_data and run.program.device.type == "cuda" and run.program.site not in _trainings:
        _trainings[run.program.site] = _Training(watermark=Watermark(run.program.device))


def _after_step(step: steps.Step) -> None:
    first = step.runs[0].program
    training = _trainings.setdefault(first.site, _Training())
    if training.is_reported or _is_quiet(first.options):
        return
    training.steps, training.accumulates = training.steps + 1, training.accumulates or any(x.adds for x in step.runs)
    measured = training.watermark.read() if training.watermark else None
    updates = [optimizers.stepped.get(each, 0) for each in optimizers_of(Recording.of(step))]
    waits = training.accumulates and min(updates, default=_REPORTED_STEP) < _REPORTED_STEP
    if training.steps >= (_MOST_BATCHES if waits else _REPORTED_STEP):
        training.is_reported = True
        try:
            with undisturbed():
                _say(line_for(Report.of_training(step), first.options, measured))
        except Exception as error:
            survive(error, "the summary", "Training goes on", strict=first.options.strict)


def _after_update(optimizer: Optimizer) -> None:
    """Says so if a module is trained, and no graph has run."""
    for training in list(_trainings.values()):
        if training.watermark and not training.is_reported:
            training.watermark.read()
    if optimizers.stepped[optimizer] != _REPORTED_STEP:
        return
    latest = max((step.number for step in steps.training_steps()), default=-1)
    trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    for module, (options, since) in list(applied.items()):
        if latest < since and not _is_quiet(options) and not trained.isdisjoint(map(id, module.parameters())):
            del applied[module]
            refusals = [each for each in take_recent() if isinstance(each, Refusal) and each.rule == "capture"]
            never = "training never called the model's forward, or that of its backbone or head"
            why = _sentence(refusals[-1]) if refusals else never
            _say(f"nothing was saved: {why}. Give apply_passes the function that computes the loss.")
            return


def line_for(report: Report, options: Options, measured: Measured | None = None) -> str:
    unseen = [each for each in report.refusals if each.hint == APPLY_THERE_TOO]
    peak, without = _peak_text(report, measured), report.peak_eager or report.peak_before
    if max(without, report.peak_before) - report.peak_after > _NOTHING * report.peak_before:
        cost = f"The rewrites take about {report.slowdown:.2f}x the time of torch.compile"
        line = f"a step's peak is {peak}; without lowtide it would be {_roughly(report)} {size_text(without)}. {cost}."
        line += " lowtide.explain() says more."
    elif STREAMED in report.rewrites:  # these graphs only run between a list's products
        line = f"{STREAMED.detail}. lowtide.explain() says more."
    else:
        line = f"nothing was saved from a step's peak of {peak}: {_why(report, options)}."
    return f"{line} Also, {_sentence(unseen[0])}." if unseen else line


def _roughly(report: Report) -> str:
    """The temporaries of the code between graphs are in no prediction."""
    return "at least" if len(report.plans) > 1 else "about"


def _peak_text(report: Report, measured: Measured | None) -> str:
    predicted = f"{_roughly(report)} {size_text(report.peak_after)} by prediction"
    if measured and measured.exact:
        text = f"{size_text(measured.nbytes)}, measured by the GPU's allocator"
    elif measured:
        text = f"{predicted} (the GPU's allocator has stayed under its earlier peak of {size_text(measured.nbytes)})"
    else:  # a CPU's allocator keeps no count
        text = f"{predicted} (the whole process, with its libraries, now holds {size_text(resident_bytes())})"
    return f"{text}, and {size_text(report.host)} wait on the host" if report.host else text


def _why(report: Report, options: Options) -> str:
    if report.meets_budget:
        return f'it fits the budget of {size_text(report.budget or 0)}. For less, give a lower one or budget="min"'
    in_graphs = (moment for moment in report.after if moment.run < len(report.plans))
    live = max((moment.live for moment in in_graphs), key=sum, default=())
    if (fixed := sum(n for kind, n in zip(KINDS, live, strict=False) if kind in _COUNTED)) > _FIXED * sum(live):
        cure = 'A budget in bytes moves them to the host, and so does offload="optimizer"'
        return f"{size_text(fixed)} of it are weights, gradients, state and inputs. {cure}"
    suspects = [each for rule in _SUSPECTS for each in report.refusals if each.rule == rule]
    suspects = [each for each in suspects if each.hint != APPLY_THERE_TOO]  # the line ends with that one
    why = _sentence(suspects[0]) if suspects else "no rewrite repays its time"
    more = 'budget="min" may spend more time' if options.budget is None else "a budget in bytes may spend any time"
    return f"{why}. To save all the same, {more}; lowtide.explain() says more"


def _sentence(why: Refusal) -> str:
    return " ".join(why.reason.split()) + (why.source and f" at {why.source}") + (why.hint and f"; {why.hint}")


def _is_quiet(options: Options) -> bool:
    is_follower = is_distributed() and distributed.get_rank() > 0
    return options.quiet or is_follower or os.environ.get("LOWTIDE_QUIET", "0") not in ("", "0")


def _say(line: str) -> None:
    say(f"lowtide: {line}\n")
