"""Fine-tune a pretrained model with TRL and LoRA. lowtide is the one marked line.

pip install trl peft
python examples/fine_tune.py                                # on Python's own reference manual
python examples/fine_tune.py --dataset trl-lib/Capybara     # on a data set from the hub, in a format that TRL reads
python examples/fine_tune.py --without                      # to compare
"""

from __future__ import annotations

import argparse
import tempfile
from pydoc_data.topics import topics
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import lowtide
from lowtide.measure.meter import MIB, working_bytes


def manual() -> datasets.Dataset:
    """The reference that comes with Python, by the Python Software Foundation. It needs no download."""
    text = " ".join(" ".join(topics.values()).split())
    return datasets.Dataset.from_dict({"text": [text[at : at + 2000] for at in range(0, len(text) - 2000, 2000)]})


def train(name: str, data: datasets.Dataset, steps: int, length: int, options: dict[str, Any] | None) -> Any:
    """`options` are lowtide's. With None, TRL runs alone."""
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if options is not None:
        model = lowtide.apply_passes(model, **options)  # the one line
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            max_steps=steps,
            max_length=length,
            per_device_train_batch_size=8,
            learning_rate=2e-3,
            bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        adapters = peft.LoraConfig(task_type="CAUSAL_LM")
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, peft_config=adapters)
        trainer.train()
    return trainer


def step_mib(trainer: Any) -> float:
    batch = next(iter(trainer.get_train_dataloader()))
    return working_bytes(lambda: trainer.training_step(trainer.model, batch.copy()), trainer.args.device) / MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--dataset", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--length", type=int, default=256, help="the most tokens in an example")
    parser.add_argument("--budget", default="min", help='"min", "auto" or a size')
    parser.add_argument("--executor", default="inductor")
    parser.add_argument("--without", action="store_true", help="leave lowtide out")
    args = parser.parse_args()
    data = datasets.load_dataset(args.dataset, split="train") if args.dataset else manual()
    options = None if args.without else {"budget": args.budget, "executor": args.executor}
    trainer = train(args.model, data, args.steps, args.length, options)
    print(f"A step's measured peak: {step_mib(trainer):,.0f} MiB above the weights and the optimizer's state.")


if __name__ == "__main__":
    main()
