"""What the server of forks.py imports. Nothing here may start a process group, a thread pool or CUDA."""

import importlib

import overheads

for name in (
    "forks",
    "runs",
    "troubles",
    "training.cli",
    "training.stages.pipeline",
    "transformers.models.qwen2.modeling_qwen2",
    "deepspeed.launcher.runner",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # ZeRO imports it as it starts, and with it Inductor
    "torch.utils.cpp_extension",
):
    importlib.import_module(name)
overheads.cache_entry_points()
overheads.freeze_survivors()
