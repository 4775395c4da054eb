"""A language model sharded over several GPUs, and patched on each.

torchrun --nproc-per-node 2 examples/tensor_parallel.py Qwen/Qwen3-0.6B
"""

import argparse
import os

import torch
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import portable_fusions as pf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder or a hub id")
name = parser.parse_args().model
if "WORLD_SIZE" not in os.environ:
    parser.error("start this with torchrun")

sharding = DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
model = AutoModelForCausalLM.from_pretrained(
    name, dtype=torch.bfloat16, distributed_config=sharding
)
tokens = torch.arange(1, 9, device=model.device)[None]

with torch.no_grad():
    expected = model(tokens).logits
    pf.patch(model)  # each rank verifies its own kernels, and never waits for another
    is_identical = all(torch.equal(model(tokens).logits, expected) for _ in range(2))

fused = pf.report(model).to_dict()["fused"]
print(f"rank {torch.distributed.get_rank()}: identical={is_identical}, {fused} fused calls")
