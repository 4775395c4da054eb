"""Tensor parallelism as transformers and diffusers do it, and DTensors, in two real processes."""

import re

import pytest
import torch

from tests.support.processes import python
from tests.support.stacks import Decoder


@pytest.mark.thorough
@pytest.mark.usefixtures("default_registry")
def test_each_rank_fuses_its_own_shard(tmp_path):
    if not torch.distributed.is_gloo_available():
        pytest.skip("needs gloo")
    Decoder(torch.device("cpu"), "qwen3-tiny").eager.save_pretrained(tmp_path)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    output = python(
        *(*torchrun, "--nproc-per-node=2", "-m", "tests.stacks.ranks", str(tmp_path)),
        CUDA_VISIBLE_DEVICES="",
        TRITON_INTERPRET="1",
    )
    for rank in (0, 1):
        assert re.search(f"rank {rank}: identical=True, [1-9]\\d* fused calls", output)
        assert f"rank {rank}: done" in output
