"""transformers' Trainer, with and without peft."""

import inspect

import peft
import pytest
import torch
import transformers as hf

from tests.integration.common import LENGTH, VOCAB, WIDTH, assert_trains_like_eager, with_aten, with_inductor


def llama():
    config = hf.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return hf.LlamaForCausalLM(config)


def lora():
    targets = ["q_proj", "v_proj"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, lora_dropout=0.1, init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def examples(count):
    """Their numbers of labels differ, so a mean of means is wrong. The Trainer must drop the column `source`."""
    rows = torch.randint(VOCAB, (count, LENGTH), generator=torch.Generator().manual_seed(count))
    labels = rows.masked_fill(torch.arange(LENGTH) < torch.arange(count)[:, None] * 37 % LENGTH, -100)
    return [{"input_ids": row, "labels": label, "source": 0} for row, label in zip(rows, labels, strict=True)]


def trainer_for(model, folder, **overrides):
    settings = {
        "max_steps": 4,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.004,
        "optim": "sgd",
        "learning_rate": 25.0,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "logging_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    arguments = hf.TrainingArguments(folder, **settings | overrides)
    trainer = hf.Trainer(model, arguments, train_dataset=examples(64), eval_dataset=examples(8))
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def trained_weights(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    ("build", "bf16", "prepare"),
    [(llama, False, with_inductor), (llama, True, with_aten), (lora, False, with_aten), (lora, True, with_aten)],
    ids=["float32-inductor", "bfloat16", "lora-float32", "lora-bfloat16"],
)
def test_trains_evaluates_and_predicts(build, bf16, prepare, tmp_path):
    def train(model, prepare):
        trainer = trainer_for(prepare(model), tmp_path, bf16=bf16)
        trainer.train()
        log = trainer.state.log_history
        assert min(line["grad_norm"] for line in log if "grad_norm" in line) > trainer.args.max_grad_norm
        figures = [line[name] for line in log for name in ("loss", "eval_loss", "grad_norm") if name in line]
        logits = torch.from_numpy(trainer.predict(examples(8)).predictions)
        return {"log": torch.tensor(figures), "logits": logits, **trained_weights(model)}, trainer.train

    assert assert_trains_like_eager(build, train, prepare).share < 1 / 3


@pytest.mark.parametrize("build", [llama, lora])
def test_resuming_ends_where_the_whole_run_did(build, tmp_path):
    def train(**how):
        torch.manual_seed(0)
        model = with_aten(build())
        trainer_for(model, tmp_path, optim="adamw_torch", learning_rate=0.01, eval_strategy="no").train(**how)
        return model

    whole, resumed = train(), train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(trained_weights(resumed), trained_weights(whole), rtol=0, atol=0)


def test_a_checkpoint_loads_without_lowtide(tmp_path):
    model = with_aten(llama())
    trainer_for(model, tmp_path, max_steps=2, eval_strategy="no").train()
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert type(loaded) is hf.LlamaForCausalLM
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("build", [llama, lora])
def test_the_trainer_reads_the_same_signature(build, tmp_path):
    plain, ours = trainer_for(build(), tmp_path), trainer_for(with_aten(build()), tmp_path)
    assert inspect.signature(ours.model.forward) == inspect.signature(plain.model.forward)
    assert ours.model_accepts_loss_kwargs
    assert (ours.label_names, ours.can_return_loss) == (plain.label_names, plain.can_return_loss)


def test_with_gradient_checkpointing(tmp_path):
    def train(model, prepare):
        trainer = trainer_for(prepare(model), tmp_path, gradient_checkpointing=True, max_steps=2, eval_strategy="no")
        trainer.train()
        return trained_weights(model), trainer.train

    assert assert_trains_like_eager(lora, train).share < 1 / 3


def test_generating_after_training_gives_the_same_tokens():
    model, prompt = llama().eval(), torch.randint(VOCAB, (2, 5))
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)
    assert torch.equal(with_aten(model).generate(prompt, max_new_tokens=6, do_sample=False), expected)
