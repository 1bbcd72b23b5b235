"""Train all of a pretrained model with AdamW in less memory than its weights, gradients and state take.

On a CPU, the host is a file under TMPDIR, so the process's resident memory stands for a card's.

python examples/larger_than_memory.py
python examples/larger_than_memory.py --without     # to compare
"""

from __future__ import annotations

import argparse
import json
import tempfile
import threading
import time
from pydoc_data.topics import topics

import psutil
import torch
import transformers

import lowtide

MIB = 1 << 20


class Resident(threading.Thread):
    """Samples the process's resident memory, from the moment that it is made."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.first = self.most = psutil.Process().memory_info().rss
        self.start()

    def run(self) -> None:
        process = psutil.Process()
        while True:
            self.most = max(self.most, process.memory_info().rss)
            time.sleep(0.002)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--budget", default="400MiB")
    parser.add_argument("--without", action="store_true", help="leave lowtide out")
    args = parser.parse_args()
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(" ".join(topics.values())[:40000], verbose=False)
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens["input_ids"]).unfold(0, 128, 128)]
    trainer_class, resident = transformers.Trainer, Resident()  # after the imports
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if not args.without:
        lowtide.apply_passes(model, budget=args.budget, executor="aten")  # the one line
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": args.steps, "logging_steps": 1, "save_strategy": "no", "report_to": []}
        trainer = trainer_class(model, transformers.TrainingArguments(folder, **settings), train_dataset=rows)
        trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    print(json.dumps({"losses": losses, "resident MiB above the imports": (resident.most - resident.first) // MIB}))


if __name__ == "__main__":
    main()
