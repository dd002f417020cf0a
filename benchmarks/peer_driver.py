"""Runs in lightly-train's own environment. Trains through its public call, and prints when each step ended.

Usage: python peer_driver.py IMAGES OUT PRECISION STEPS BATCH ACCELERATOR
"""

import json
import sys
import time

import lightly_train
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def main(images, out, precision, steps, batch, accelerator):
    ends = []

    def note_the_end(*_):
        if accelerator == "gpu":
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    register_optimizer_step_post_hook(note_the_end)
    lightly_train.pretrain(
        out=out,
        data=images,
        model="dinov2/vits14-noreg-notpretrained",
        method="dinov2",
        model_args={"drop_path_rate": 0.1, "drop_path_uniform": True},
        method_args={"output_dim": 65536},
        batch_size=int(batch),
        accelerator=accelerator,
        devices=1,
        overwrite=True,
        trainer_args={"max_steps": int(steps)},
        **({} if precision == "default" else {"precision": precision}),
    )
    print("\n" + json.dumps(ends))


if __name__ == "__main__":
    main(*sys.argv[1:])
