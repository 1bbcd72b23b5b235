"""Train a small Llama on several processes: `torchrun --standalone --nproc-per-node 2 examples/many_ranks.py`.

Each rank uses a GPU if there is one for it, and else the CPU. `--without` leaves lowtide out, for comparison.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import lowtide
from lowtide.measure.meter import MIB, working_bytes

VOCABULARY, SEQUENCES, LENGTH = 2000, 8, 128


def counting(device: torch.device) -> torch.Tensor:
    """Runs of consecutive tokens, which the model learns to continue."""
    return ((torch.randint(100, (SEQUENCES, 1)) + torch.arange(LENGTH)) % VOCABULARY).to(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wrapper", choices=["fsdp", "ddp"], default="fsdp")
    parser.add_argument("--executor", choices=["inductor", "aten"], default="inductor")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--without", action="store_true")
    args = parser.parse_args()
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 6, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes)).to(device)
    if not args.without:
        lowtide.apply_passes(model, budget="min", executor=args.executor)
    if args.wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    torch.manual_seed(dist.get_rank())
    losses = []

    def step() -> None:
        tokens = counting(device)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    for _ in range(args.steps):
        step()
    peak = working_bytes(step, device) / MIB
    if dist.get_rank() == 0:
        print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}; a step works in {peak:.1f} MiB on this rank")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
