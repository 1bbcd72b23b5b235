"""Public architectures as their libraries define them, from small configurations. Dropout is left at its default."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from golden.case import Builder, Case, Workload

WIDTH, VOCAB, LENGTH = 48, 8009, 125
_LAYERS = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4}
_DECODER = _LAYERS | {"vocab_size": VOCAB, "num_key_value_heads": 2}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

ARCHITECTURES: dict[str, Case] = {}


def architecture(builder: Builder) -> Builder:
    ARCHITECTURES[builder.__name__] = Case(builder.__name__, builder)
    return builder


def text(rows, length=LENGTH):
    """A batch as a collator makes it: the last row is padded, and its padding has no labels."""
    tokens, mask = torch.randint(3, VOCAB, (rows, length)), torch.ones(rows, length, dtype=torch.long)
    mask[-1, length // 2 :] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


@architecture
def gpt2(scale):
    config = hf.GPT2Config(vocab_size=VOCAB, n_embd=WIDTH, n_layer=1, n_head=4, n_positions=LENGTH, **_TOKEN_IDS)
    return Workload(hf.GPT2LMHeadModel(config), kwargs=text(8 * scale))


@architecture
def llama(scale):
    return Workload(hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER)), kwargs=text(8 * scale))


@architecture
def gemma2(scale):
    config = hf.Gemma2Config(**_DECODER, head_dim=12, sliding_window=32)
    return Workload(hf.Gemma2ForCausalLM(config), kwargs=text(8 * scale))


@architecture
def mixtral(scale):
    config = hf.MixtralConfig(**_DECODER, num_local_experts=4, output_router_logits=True)
    return Workload(hf.MixtralForCausalLM(config), kwargs=text(8 * scale))


@architecture
def bert(scale):
    batch = text(8 * scale)
    batch["labels"][torch.rand(batch["labels"].shape) > 0.15] = -100
    return Workload(hf.BertForMaskedLM(hf.BertConfig(**_LAYERS, vocab_size=VOCAB)), kwargs=batch)


@architecture
def t5(scale):
    config = hf.T5Config(
        vocab_size=VOCAB, d_model=WIDTH, d_kv=12, d_ff=4 * WIDTH, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    batch = text(8 * scale, 40) | {"labels": text(8 * scale)["labels"]}
    return Workload(hf.T5ForConditionalGeneration(config), kwargs=batch)


@architecture
def whisper(scale):
    stack = {"layers": 1, "attention_heads": 4, "ffn_dim": 4 * WIDTH}
    config = hf.WhisperConfig(
        vocab_size=VOCAB,
        d_model=WIDTH,
        max_source_positions=100,
        max_target_positions=LENGTH,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stack.items()},
        **_TOKEN_IDS,
    )
    batch = {"input_features": torch.randn(8 * scale, 80, 200), "labels": text(8 * scale)["labels"]}
    return Workload(hf.WhisperForConditionalGeneration(config), kwargs=batch)


@architecture
def clip(scale):
    config = hf.CLIPConfig(
        text_config=_LAYERS | _TOKEN_IDS | {"vocab_size": VOCAB},
        vision_config=_LAYERS | {"image_size": 32, "patch_size": 8},
        projection_dim=32,
    )
    pairs = 256 * scale
    batch = {"input_ids": torch.randint(3, VOCAB, (pairs, 16)), "pixel_values": torch.randn(pairs, 3, 32, 32)}
    return Workload(hf.CLIPModel(config), kwargs=batch | {"return_loss": True})


def images(count, size):
    return {"pixel_values": torch.randn(count, 3, size, size), "labels": torch.randint(10, (count,))}


@architecture
def vit(scale):
    config = hf.ViTConfig(**_LAYERS, image_size=64, patch_size=8, num_labels=10)
    return Workload(hf.ViTForImageClassification(config), kwargs=images(64 * scale, 64))


@architecture
def resnet(scale):
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=10)
    return Workload(hf.ResNetForImageClassification(config), kwargs=images(64 * scale, 64))


class RecurrentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(VOCAB, WIDTH), nn.Dropout(0.1)
        self.lstm, self.head = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True), nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens, targets):
        hidden, state = self.lstm(self.dropout(self.embedding(tokens)))
        return F.cross_entropy(self.head(self.dropout(hidden)).flatten(0, 1), targets.flatten()), state


@architecture
def lstm(scale):
    tokens = torch.randint(VOCAB, (8 * scale, LENGTH + 1))
    return Workload(RecurrentModel(), (tokens[:, :-1], tokens[:, 1:]))
