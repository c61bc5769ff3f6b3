"""Trains a small GPT-2 with Hugging Face's Trainer. It knows nothing of commbench."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--cap", type=float)
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--history", type=Path, help="Gets rank 0's clock after each step.")
args = parser.parse_args()

torch.manual_seed(0)
config = GPT2Config(vocab_size=512, n_positions=128, n_embd=args.width, n_layer=6, n_head=4)
tokens = torch.randint(512, (4096, 128))
settings = TrainingArguments(
    output_dir=tempfile.gettempdir(),
    use_cpu=True,
    ddp_backend="gloo",
    ddp_bucket_cap_mb=args.cap,
    ddp_find_unused_parameters=False,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=args.accumulate,
    max_steps=args.steps,
    save_strategy="no",
    logging_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
data = [{"input_ids": row, "labels": row} for row in tokens]
trainer = Trainer(GPT2LMHeadModel(config), settings, train_dataset=data)


def log_time(*_: Any) -> None:
    with args.history.open("a") as log:
        print(time.perf_counter(), file=log)


if args.history and settings.process_index == 0:
    trainer.create_optimizer().register_step_post_hook(log_time)
trainer.train()
