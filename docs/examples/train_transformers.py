"""transformers' Trainer on a compiled GPT-2, with clipping, accumulation, evaluation and checkpoints."""

import tempfile

import torch
import transformers

import hal


def train(wrap, folder):
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    texts = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(12) + torch.randint(50, (64, 1)))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=12,
        learning_rate=0.01,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=6,
        save_steps=6,
        use_cpu=True,
    )
    trainer = transformers.Trainer(wrap(model), arguments, train_dataset=texts, eval_dataset=texts)
    trainer.train()
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


with tempfile.TemporaryDirectory() as compiled, tempfile.TemporaryDirectory() as eager:
    losses = train(lambda model: hal.compile(model, gradients=True), compiled)
    torch.testing.assert_close(losses, train(lambda model: model, eager), rtol=1e-3, atol=1e-3)
    assert losses[1] < losses[0]
    saved = [transformers.AutoModelForCausalLM.from_pretrained(f"{each}/checkpoint-12") for each in (compiled, eager)]
    torch.testing.assert_close(saved[0].lm_head.weight, saved[1].lm_head.weight, rtol=1e-3, atol=1e-3)
