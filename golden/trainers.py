"""Real trainers on small random models, for tests/integration/test_stacks.py and tools/benchmark_stacks.py.

A job takes the added `line`, whether to turn on the library's own `lean` setting, and the model's `depth`. It trains
for a few steps in the current folder, and gives what it logged and a function that runs one more forward and backward.
"""

import contextlib
import copy
import io
import random
from unittest import mock

import torch
import torch.nn.functional as F
import transformers as hf
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

VOCAB, WIDTH, STEPS = 3001, 64, 3
SPECIAL = {"pad": 0, "eos": 1, "bos": 2}
WORDS = [f"<{number}>" for number in range(VOCAB)]


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, WORDS[3]))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made = hf.PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=["input_ids", "attention_mask"])
    made.pad_token, made.eos_token, made.bos_token = (WORDS[number] for number in SPECIAL.values())
    return made


def sentences(rows, **lengths):
    numbers = random.Random(1)
    columns = {
        name: [" ".join(numbers.choices(WORDS[4:], k=k)) + " " for _ in range(rows)] for name, k in lengths.items()
    }
    return Dataset.from_dict(columns)


def transformer(kind, depth):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": depth, "num_attention_heads": 2}
    special = {f"{name}_token_id": number for name, number in SPECIAL.items()}
    config = hf.AutoConfig.for_model(kind, vocab_size=VOCAB, **sizes, **special)
    return (hf.AutoModelForCausalLM if kind == "llama" else hf.AutoModel).from_config(config)


def arguments(kind, lean, batch=16, **more):
    silent = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    steps = {"max_steps": STEPS, "logging_steps": 1, "learning_rate": 1e-3, "per_device_train_batch_size": batch}
    return kind(".", use_cpu=True, bf16=False, gradient_checkpointing=lean, **silent, **steps, **more)


def trained(trainer):
    with mock.patch.object(trainer, "training_step", wraps=trainer.training_step) as step:
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.train()
        model, batch, *rest = step.call_args.args

    def again():
        trainer.training_step(model, batch.copy(), *rest)
        model.zero_grad()

    return [row[name] for row in trainer.state.log_history if "loss" in row for name in ("loss", "grad_norm")], again


def label_smoothing(line, lean, depth):
    tokens = torch.randint(4, VOCAB, (48, 160), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    settings = arguments(hf.TrainingArguments, lean, label_smoothing_factor=0.1)
    return trained(hf.Trainer(line(transformer("llama", depth)), settings, train_dataset=data))


def sft_with_lora(line, lean, depth):
    import peft
    import trl

    given = {"train_dataset": sentences(48, text=160), "processing_class": tokenizer()}
    adapters, model = peft.LoraConfig(task_type="CAUSAL_LM"), line(transformer("llama", depth))
    return trained(trl.SFTTrainer(model, arguments(trl.SFTConfig, lean), peft_config=adapters, **given))


def dpo(line, lean, depth):
    import trl

    given = {"train_dataset": sentences(48, prompt=50, chosen=30, rejected=40), "processing_class": tokenizer()}
    model = line(transformer("llama", depth))
    return trained(trl.DPOTrainer(model, copy.deepcopy(model), arguments(trl.DPOConfig, lean), **given))


def grpo(line, lean, depth):
    import trl

    def low_numbers(completion_ids, **_):
        return [-sum(ids) / len(ids) / VOCAB for ids in completion_ids]

    # One generation serves eight steps, so the measured one only trains.
    sampling = {"num_generations": 4, "max_completion_length": 24, "num_iterations": 8}
    given = {"train_dataset": sentences(16, prompt=120), "processing_class": tokenizer()}
    settings = arguments(trl.GRPOConfig, lean, **sampling)
    return trained(trl.GRPOTrainer(line(transformer("llama", depth)), low_numbers, settings, **given))


def embeddings(line, lean, depth):
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import losses

    for part in (transformer("bert", depth), tokenizer()):
        part.save_pretrained("encoder")
    model = line(library.SentenceTransformer("encoder", device="cpu"))
    cached = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=16)
    settings = arguments(library.SentenceTransformerTrainingArguments, False, batch=96)
    data, loss = sentences(288, query=40, answer=40), cached if lean else losses.MultipleNegativesRankingLoss(model)
    return trained(library.SentenceTransformerTrainer(model, settings, data, loss=loss))


def diffusion(line, lean, depth):
    """The loop of diffusers' scripts for unconditional images. The U-Net has about `depth` residual blocks."""
    import accelerate
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    sizes = {"block_out_channels": (16, 32), "layers_per_block": max(1, (depth - 4) // 4), "norm_num_groups": 4}
    unet = line(diffusers.UNet2DModel(32, **blocks, **sizes))
    if lean:
        unet.enable_gradient_checkpointing()
    accelerator, schedule = accelerate.Accelerator(cpu=True), diffusers.DDPMScheduler()
    unet, optimizer = accelerator.prepare(unet, torch.optim.SGD(unet.parameters(), 0.05))
    images, log = torch.randn(16, 3, 32, 32), []

    def backward():
        noise, times = torch.randn_like(images), torch.randint(schedule.config.num_train_timesteps, (len(images),))
        loss = F.mse_loss(unet(schedule.add_noise(images, noise, times), times).sample, noise)
        accelerator.backward(loss)
        return loss.item()

    for _ in range(STEPS):
        log += backward(), accelerator.clip_grad_norm_(unet.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
    return log, lambda: (backward(), unet.zero_grad())


def lightning_step(line, lean, depth):
    """The line is on the inner model, and the loss is in `training_step`."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = line(transformer("llama", depth))
            if lean:
                self.model.gradient_checkpointing_enable()

        def training_step(self, tokens):
            logits = self.model(tokens, use_cache=False).logits[:, :-1]
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            log.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module, log = Module(), []
    batches = list(torch.randint(VOCAB, (STEPS, 16, 160)))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(module, loader)
    return list(log), lambda: (module.training_step(batches[0]).backward(), module.zero_grad())


JOBS = {job.__name__: job for job in (label_smoothing, sft_with_lora, dpo, grpo, embeddings, diffusion, lightning_step)}
# The cached loss does by hand what lowtide does, and draws other dropout masks. So lowtide runs without it.
REPLACED = {"embeddings"}
