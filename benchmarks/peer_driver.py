"""Runs in lightly-train's own environment. Trains through its public call, and prints when each step ended.

Usage: python peer_driver.py IMAGES OUT PRECISION STEPS
"""

import json
import sys
import time

import lightly_train
from torch.optim.optimizer import register_optimizer_step_post_hook


def main(images, out, precision, steps):
    ends = []
    register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter()))
    lightly_train.pretrain(
        out=out,
        data=images,
        model="dinov2/vits14-noreg-notpretrained",
        method="dinov2",
        model_args={"drop_path_rate": 0.1, "drop_path_uniform": True},
        method_args={"output_dim": 65536},
        batch_size=16,
        accelerator="cpu",
        overwrite=True,
        trainer_args={"max_steps": int(steps)},
        **({} if precision == "default" else {"precision": precision}),
    )
    print("\n" + json.dumps(ends))


if __name__ == "__main__":
    main(*sys.argv[1:])
