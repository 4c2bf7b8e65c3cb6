"""The Hybrid Engine's inference kernels. DeepSpeed injects them by a layer's class, whether or not they can run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from training.engine.runtime import load_deepspeed, without_prints
from training.models.overriding import overriding

_ENGINE_LISTS = ("_inference_containers", "_orig_modules", "_orig_fwds", "_orig_modules_others", "_orig_fwds_others")


@contextmanager
def without_kernels() -> Iterator[None]:
    """A Hybrid Engine that is built in here finds no kernels for any model, and compiles none."""

    def find_none(engine: Any) -> None:
        engine.inference_policies = {}

    library = load_deepspeed().runtime.hybrid_engine
    with (
        overriding(library.DeepSpeedHybridEngine, "populate_all_inference_policies", find_none),
        overriding(library, "WorkspaceOp", lambda: None),  # it needs nvcc, and only the kernels need it
    ):
        yield


def kernels_exist() -> bool:
    """Whether DeepSpeed has them built, or could build them here."""
    accelerator = load_deepspeed().get_accelerator()
    if accelerator.device_name() == "cpu":
        return False
    from torch.utils import cpp_extension  # its import warns on a machine without a GPU

    builder = accelerator.create_op_builder("InferenceBuilder")
    is_built = load_deepspeed().git_version_info.installed_ops.get(builder.name, False)
    has_compiler = bool(cpp_extension.CUDA_HOME and Path(cpp_extension.CUDA_HOME, "bin", "nvcc").exists())
    with without_prints():
        return bool(is_built or (has_compiler and builder.is_compatible()))


def inject(engine: Any) -> bool:
    """False if DeepSpeed has no kernels for this layout."""
    before = {parameter: (parameter.requires_grad, dict(vars(parameter))) for parameter in engine.module.parameters()}
    try:
        with without_prints():
            engine.create_inference_module()
            if engine._inference_containers:
                engine.workspace = load_deepspeed().runtime.hybrid_engine.WorkspaceOp()
    finally:
        # It freezes the output layer, and marks it as split over ranks.
        for parameter, (trains, attributes) in before.items():
            parameter.requires_grad_(trains)
            for name in vars(parameter).keys() - attributes.keys():
                delattr(parameter, name)
    return bool(engine._inference_containers)


def withdraw(engine: Any) -> None:
    """Undoes `inject`, also one that failed half-way."""
    for name in _ENGINE_LISTS:
        setattr(engine, name, [])
    vars(engine.module).pop("generate", None)


@contextmanager
def kernels_running(engine: Any) -> Iterator[None]:
    """The engine's `eval` puts the kernels in the layers' place, and its `train` takes them out."""
    try:
        with without_prints():
            engine.eval()
        yield
    finally:
        engine.train()
        engine.module.eval()
