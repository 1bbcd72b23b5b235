"""Whole trainings of Llamas in transformers' `Trainer`, at real size, for a GPU or its stand-in."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import torch
import transformers

from golden.full_size import VOCAB

# The peaks in bytes of the headline jobs and of the demo. `tools/benchmark_jobs.py --record` writes those of the jobs.
RECORD = Path(__file__).with_name("headline.json")
SHAPES = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
# The first has no optimizer state, so it takes a second to reach the peak.
_STEPS = 2


@dataclass(frozen=True)
class Job:
    """Each trains with AdamW, clipping and bfloat16's autocast. `padding` is the tokens that each row's mask hides."""

    shape: str
    rows: int
    length: int
    dtype: torch.dtype = torch.bfloat16
    lora: bool = False
    accumulation: int = 1
    padding: int = 0

    def model(self, *, on_host: bool = False) -> Any:
        """On the host its weights are never filled in, so on the stand-in they take no memory."""
        sizes = {"num_attention_heads": 32, "num_key_value_heads": 8} | SHAPES[self.shape]
        config = transformers.LlamaConfig(vocab_size=VOCAB, use_cache=False, **sizes)
        with torch.device("meta" if on_host else "cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        if on_host:
            for module in model.modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    setattr(module, name, torch.nn.Parameter(_zeros_like(weight)))
                for name, buffer in list(module.named_buffers(recurse=False)):
                    setattr(module, name, torch.ones_like(buffer, device="cpu"))
            model.tie_weights()
        if not self.lora:
            return model
        import peft

        return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", r=16, target_modules="all-linear"))

    def example(self) -> dict[str, torch.Tensor]:
        tokens = torch.arange(self.length)
        mask = {"attention_mask": (tokens < self.length - self.padding).long()} if self.padding else {}
        return {"input_ids": tokens, "labels": tokens, **mask}

    def train(self, model: Any, **flags: bool) -> tuple[int, Callable[[], None]]:
        """The allocator's peak, and a function that makes one more step. `flags` are the trainer's."""
        torch.cuda.reset_peak_memory_stats()
        with TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=self.rows,
                gradient_accumulation_steps=self.accumulation,
                max_steps=_STEPS,
                bf16=True,
                save_strategy="no",
                report_to=[],
                disable_tqdm=True,
                **flags,
            )
            examples = [self.example()] * (_STEPS * self.rows * self.accumulation)
            trainer = transformers.Trainer(model, arguments, train_dataset=examples)
            trainer.train()
        peak = torch.cuda.max_memory_allocated()
        batches, labelled = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), self.accumulation, "cuda")

        def step() -> None:
            for batch in batches:
                trainer.training_step(trainer.model, dict(batch), labelled)
            torch.nn.utils.clip_grad_norm_(model.parameters(), arguments.max_grad_norm)
            trainer.optimizer.step()
            model.zero_grad()

        return peak, step


JOBS = {
    "full_1b": Job("1B", 8, 2048),
    "mixed_1b": Job("1B", 4, 2048, torch.float32, accumulation=2),
    "lora_8b": Job("8B", 4, 4096, lora=True),
    "padded_8b": Job("8B", 8, 2048, lora=True, padding=16),
}
# These are only run under a budget in bytes.
LARGE_JOBS = {"full_8b": Job("8B", 16, 4096), "lora_70b": Job("70B", 4, 4096, lora=True)}


def _zeros_like(weight: torch.Tensor) -> torch.Tensor:
    with NamedTemporaryFile() as file:
        return torch.from_file(file.name, shared=True, size=weight.numel(), dtype=weight.dtype).view(weight.shape)


def recorded_peaks() -> dict[str, int]:
    return json.loads(RECORD.read_text())
