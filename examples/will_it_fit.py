"""Does a training step of Llama 3 8B fit an 80 GiB card? No GPU is needed, and no memory for the weights."""

import argparse

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import lowtide


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--budget", default="80GiB")
    parser.add_argument("--html", metavar="PATH", help="also write the report as a page")
    args = parser.parse_args()

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=args.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=args.length,
        use_cache=False,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.zeros(args.batch, args.length, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters())

    @lowtide.apply_passes(budget=args.budget)
    def step(tokens):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    report = lowtide.explain(step, tokens)
    print(report)
    if args.html:
        report.to_html(args.html)


if __name__ == "__main__":
    main()
