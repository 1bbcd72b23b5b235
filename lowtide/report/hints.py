"""What a user can do about a refusal whose maker knows of no cure, or whose line is in a library."""

from __future__ import annotations

from dataclasses import replace

from lowtide.remarks import Refusal

_ELSEWHERE = 'budget="min", or a size, makes up for it elsewhere'
# By the rule and some words of the reason. The first that matches is taken.
_HINTS = (
    ("capture", "graph break", "if a large tensor crosses it, give apply_passes the code on each side, or a budget"),
    ("capture", "lazy layers", "call the model once before apply_passes"),
    ("capture", "TorchDispatchMode", "call the model outside that mode"),
    ("capture", "disables compiling", "unset it"),
    ("capture", "stance", 'call torch.compiler.set_stance("default")'),
    ("capture", "recompile limit", "pad batches to a few lengths, and keep the other arguments the same"),
    ("capture", "", "strict=True raises it with its traceback; give apply_passes the submodules that do compile"),
    ("passes", "failed", "strict=True raises it with its traceback; disable=[...] switches off the rule that it names"),
    ("passes", "ops, and the passes take", "give apply_passes each block, or one step of the loop"),
    ("shard", "draws random numbers", f"draw the noise outside the model and pass it in; or {_ELSEWHERE}"),
    ("shard", "", _ELSEWHERE),
    ("parts", "batch norm", "a frozen norm or a group norm treats samples apart; a size as budget tiles the batch"),
    ("parts", "draws random numbers", "set that layer's dropout to 0"),
    ("parts", "", f"a smaller batch with gradient accumulation divides it; or {_ELSEWHERE}"),
    ("tiles", "", 'offload="activations" sends what is stored to the host'),
    ("layers", "", "only the first step is slower, and the plan is cached"),
    ("defer_output", "", "ask the model for its loss alone, or give apply_passes the function that computes the loss"),
    ("record_output", "", "give apply_passes the function that computes the loss"),
    ("stream", "", "give apply_passes the whole step, with its backward()"),
    ("arena", "", "pass arena=False"),
)


def with_a_hint(refusal: Refusal) -> Refusal:
    hints = (hint for rule, words, hint in _HINTS if rule == refusal.rule and words in refusal.reason)
    return refusal if refusal.hint else replace(refusal, hint=next(hints, ""))
