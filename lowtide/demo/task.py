"""What the demo trains: a model, and English text as its tokens."""

from __future__ import annotations

from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

from lowtide.demo.gpt import SmallGPT

LENGTH = 128


@dataclass(frozen=True)
class Task:
    name: str
    model: nn.Module
    tokens: Tensor
    batch_size: int
    learning_rate: float

    def batches(self, count: int, device: str) -> list[Tensor]:
        """Passages from all over the text, the same ones on every call."""
        passages = self.tokens.unfold(0, LENGTH, LENGTH)
        picks = torch.randint(len(passages), (count, self.batch_size), generator=torch.Generator().manual_seed(0))
        return [passages[pick].to(device) for pick in picks]


def load_task(model_name: str | None) -> Task:
    if model_name is not None:
        print(f"Loading {model_name} ...", flush=True)
        try:
            return pretrained_task(model_name)
        except Exception as error:  # no transformers, no network, no such model: each library has its own type
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            print(f"{model_name} is not available ({reason}).\nTraining the built-in model instead.")
    return built_in_task()


def pretrained_task(name: str) -> Task:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(english_words()), verbose=False)["input_ids"]
    return Task(name, model, torch.tensor(tokens), batch_size=8, learning_rate=5e-5)


def built_in_task() -> Task:
    words = english_words()
    vocabulary = {word: index for index, word in enumerate(sorted(set(words)))}
    torch.manual_seed(0)
    model = SmallGPT(len(vocabulary), LENGTH)
    tokens = torch.tensor([vocabulary[word] for word in words])
    return Task(f"a small GPT over {len(vocabulary):,} words", model, tokens, batch_size=32, learning_rate=3e-3)


def english_words() -> list[str]:
    """The Python language reference, which comes with Python, less the rules of its tables and headings."""
    text = " ".join(topics[topic] for topic in sorted(topics))
    return [word for word in text.split() if word.strip("-=+*|~")]
