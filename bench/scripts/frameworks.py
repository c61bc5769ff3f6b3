"""One small model under DeepSpeed or Lightning: frameworks.py deepspeed|lightning.

With $HISTORY, rank 0 writes its clock after each step.
"""

import importlib
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

WIDTH = 768
model = nn.Sequential(
    *(one for _ in range(4) for one in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)))
)
batches = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(torch.randn(256 * 60, WIDTH)), 256
)
groups = [{"params": [one for one in model.parameters() if one.ndim == n]} for n in (1, 2)]
optimizer = torch.optim.AdamW(groups, 1e-4)
framework = importlib.import_module(sys.argv[1])


def note_step() -> None:
    if os.environ["RANK"] == "0" and (history := os.environ.get("HISTORY")):
        with Path(history).open("a") as log:
            print(time.perf_counter(), file=log)


if sys.argv[1] == "deepspeed":
    config = {
        "train_micro_batch_size_per_gpu": 256,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6},
    }
    engine, *_ = framework.initialize(model=model, optimizer=optimizer, config=config)
    for (batch,) in batches:
        engine.backward(engine(batch).square().mean())
        note_step()
        engine.step()
else:

    class Module(framework.LightningModule):  # type: ignore[name-defined, misc]
        def training_step(self, batch: list[torch.Tensor]) -> Any:
            return self.net(batch[0]).square().mean()

        def on_before_optimizer_step(self, _: Any) -> None:
            note_step()

        def configure_optimizers(self) -> Any:
            return optimizer

    module = Module()
    module.net = model
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = framework.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=9, **quiet)
    trainer.fit(module, batches)
