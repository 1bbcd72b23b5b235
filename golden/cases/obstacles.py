"""Code that lowtide cannot see through. It must stay right, and say what stopped it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from golden.case import Workload, case
from golden.cases.heads import TOKENS, Head, hidden_and_target


@torch.library.custom_op("golden::centre", mutates_args=())
def centre(logits: Tensor) -> Tensor:
    """Couples the rows, so a compiler that guessed how to split it would be wrong."""
    return logits - logits.mean(0)


centre.register_fake(lambda logits: torch.empty_like(logits))
centre.register_autograd(lambda context, gradient: centre(gradient))


class CentredHead(Head):
    def forward(self, hidden, target):
        return F.cross_entropy(centre(self.head(hidden)), target)


@case()
def custom_op_on_logits(scale):
    return Workload(CentredHead(), hidden_and_target(TOKENS * scale))


class CheckedLogits(Head):
    def forward(self, hidden, target):
        logits = self.head(hidden)
        if logits.max() > 1e4:
            raise FloatingPointError("the logits have diverged")
        return F.cross_entropy(logits, target)


@case()
def graph_break_at_logits(scale):
    return Workload(CheckedLogits(), hidden_and_target(TOKENS * scale))
