"""Containers, and machines that these tests can only imitate."""

import os
from pathlib import Path

import psutil
import pytest
import torch

from dinocli import hardware
from dinocli import hardware as limits
from dinocli.errors import UserError
from dinocli.launching import must_launch
from dinocli.training import learner
from tests.helpers import make_plan

GB = 2**30
CGROUPS = {
    "version 2, limited above": (
        "0::/pods/mine",
        {"pods/cpu.max": "150000 100000", "pods/memory.max": 2 * GB}
        | {"pods/mine/cpu.max": "max 100000", "pods/mine/memory.max": "max"},
    ),
    "version 2, at the root": ("0::/", {"cpu.max": "50000 100000", "memory.max": 2 * GB}),
    "version 1, seen from inside": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/x",
        {"cpu,cpuacct/cpu.cfs_quota_us": 100000, "cpu,cpuacct/cpu.cfs_period_us": 100000}
        | {"memory/memory.limit_in_bytes": 2 * GB},
    ),
}


def contain(monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        Path("cgroup", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cgroup", name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "_MOUNT", Path("cgroup"))
    monkeypatch.setattr(limits, "_MEMBERSHIP", Path("cgroup/membership"))


@pytest.mark.parametrize("name", CGROUPS)
def test_a_containers_limits_set_threads_and_workers(monkeypatch, name):
    contain(monkeypatch, *CGROUPS[name])
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(range(64)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(4)
    chosen = hardware.choose_hardware("cpu")
    assert (torch.get_num_threads(), chosen.automatic_workers(), chosen.memory()) == (1, 0, 2 * GB)


def test_no_limit_is_the_machine(monkeypatch):
    files = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
    contain(monkeypatch, "2:cpu:/\n1:memory:/", files | {"memory/memory.limit_in_bytes": 2**63 - 4096})
    assert (limits.cpu_quota(), limits.usable_memory()) == (None, psutil.virtual_memory().total)


def test_little_memory_gives_a_smaller_micro_batch(images, monkeypatch):
    settings = "train.micro_batch_size=auto", "train.batch_size=32"
    free = make_plan(images, *settings).execution.micro_batch
    contain(monkeypatch, "0::/", {"memory.max": 2**22})
    assert make_plan(images, *settings).execution.micro_batch < free


@pytest.mark.parametrize(("build", "cause"), [(None, "without CUDA"), ("13.0", "for CUDA 13.0")])
def test_a_card_that_torch_cannot_use_draws_a_warning(monkeypatch, caplog, build, cause):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA GeForce RTX 3060, 470.82'")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", build)
    for backend in (torch.cuda, torch.backends.mps):
        monkeypatch.setattr(backend, "is_available", lambda: False)
    hardware._warn_of_an_unused_card.cache_clear()
    hardware.choose_hardware("cpu")
    assert not caplog.text
    hardware.choose_hardware()
    assert "RTX 3060: its driver is 470.82" in caplog.text and cause in caplog.text


def test_a_card_that_is_older_than_torchs_kernels_is_passed_over(monkeypatch, caplog):
    cards = [(6, 1)]
    imitations = {
        "is_available": lambda: True,
        "device_count": lambda: len(cards),
        "get_device_capability": lambda index: cards[index],
        "get_device_name": lambda index: "GTX 1080",
        "get_arch_list": lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"],
        "set_device": lambda device: None,
    }
    for name, imitation in imitations.items():
        monkeypatch.setattr(torch.cuda, name, imitation)
    assert hardware.choose_hardware().device.type == "cpu" and "6.1, and this torch needs 7.5" in caplog.text
    with pytest.raises(UserError, match="GTX 1080"):
        hardware.choose_hardware("cuda")
    cards.append((8, 6))
    assert hardware.choose_hardware(precision="fp32").device == torch.device("cuda:1")


def test_ranks_on_windows_are_refused(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="WSL"):
        patch.setattr("sys.platform", "win32")
        must_launch(2)


@pytest.mark.parametrize(
    "words", ["MPS backend out of memory (MPS allocated: 8.9 GiB).", "CUDA error: out of memory"]
)
def test_a_drivers_words_for_no_memory_halve_the_micro_batch(images, monkeypatch, words):
    real = learner.compute_gradients

    def cramped(plan, student, teacher, encoder, scale):
        if encoder.execution.micro_batch > 4:
            raise RuntimeError(words)
        return real(plan, student, teacher, encoder, scale)

    monkeypatch.setattr(learner, "compute_gradients", cramped)
    training = learner.Learner(make_plan(images, "train.micro_batch_size=8"))
    training.step(next(training.plan.training_batches()))
    assert training.execution.micro_batch == 4
