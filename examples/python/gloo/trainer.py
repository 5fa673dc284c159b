"""Hugging Face's Trainer on a tiny language model."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (32, 8))]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=4,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=texts)
    trainer.train()

if trainer.is_world_process_zero():
    print("losses:", [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
torch.distributed.destroy_process_group()
