"""Finds a model's files and reads its weights. No remote code runs, and no pickle is read unasked."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig

from training.config.files import full_path
from training.errors import UserError, first_line
from training.folders.fingerprints import fingerprint
from training.folders.model_names import locate_model
from training.models.dequantising import load_dequantised, take_quantization
from training.models.extras import keep_extras
from training.models.families import build, classifier_class, language_class, without_zero3
from training.models.libraries import load_bitsandbytes
from training.models.lora.adapter import Adapter
from training.models.lora.four_bit import adopt_quantised, quantise
from training.models.lora.update import Update
from training.models.rounding import is_finer
from training.models.saving import without_progress_bars
from training.models.stored_weights import keep_stored_weights
from training.models.weight_files import config_files, stored_dtype, weight_files

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """What a new adapter goes on: a model, and the update of an earlier adapter that it must carry along."""

    base: str  # from any working directory
    fingerprint: str  # of that model's weights
    update: Update


class ModelFiles:
    """A whole model at `location`, and the `adapters` that go on it in turn. Most often there are none."""

    def __init__(self, name: str, flag: str, allow_pickle: bool) -> None:
        self.name = name
        self.flag = flag
        self.allow_pickle = allow_pickle
        self.adapters: list[Adapter] = []
        self.location = locate_model(name, flag)
        self.dithers = True
        self._has_dequantised = False
        with self.explaining("cannot be found or opened"):
            while adapter := Adapter.at(self.location, allow_pickle):
                if _from_anywhere(adapter.location) in [_from_anywhere(each.location) for each in self.adapters]:
                    raise UserError(f"The adapter {name} goes on itself. Mend base_model_name_or_path in its config.")
                self.adapters.insert(0, adapter)
                self.location = locate_model(adapter.base, flag, adapter=name)
            self.config = AutoConfig.from_pretrained(self.location, trust_remote_code=False)
        self._quantization = take_quantization(self.config, name, flag)

    @property
    def locations(self) -> list[str]:
        """The whole model's first."""
        return [self.location, *(adapter.location for adapter in self.adapters)]

    @property
    def classifies(self) -> bool:
        """Of the whole model, without its adapters."""
        return any("SequenceClassification" in name for name in self.config.architectures or ())

    @property
    def weights(self) -> list[Path]:
        """The whole model's. Those of a Hub model are fetched."""
        return weight_files(self.location, self.allow_pickle)

    def saved_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What a model that runs in `dtype` is saved in: that, or the precision of these files if it is finer."""
        with self.explaining("cannot be loaded"):
            stored = None if self._quantization or dtype == torch.float32 else stored_dtype(self.weights)
        return stored if stored in (torch.float32, torch.float16) and is_finer(stored, dtype) else dtype

    def fingerprint(self) -> str:
        """Of the weights and the config files, wherever the model lies."""
        with self.explaining("cannot be loaded"):
            adapters = [path for adapter in self.adapters for path in (adapter.weights, adapter.config_file)]
            return fingerprint([*self.weights, *config_files(self.location), *adapters])

    def read(
        self, model_class: Any, config: Any, dtype: torch.dtype, in_4bit: bool, template: object, **options: Any
    ) -> tuple[Any, list[str], Start]:
        """The model with its adapters merged, the names of the weights that no file has, and its start."""
        if in_4bit:
            load_bitsandbytes()
        with self.explaining("cannot be loaded"), without_progress_bars():
            self._check_bases()
            outline = build(model_class, config) if self.adapters or in_4bit else None
            updates = [adapter.update(outline) for adapter in self.adapters]
            # Those up to the last that only PEFT can merge go into whole, unrounded weights.
            unrounded = max((depth + 1 for depth, update in enumerate(updates) if not update), default=0)
            with without_zero3() if in_4bit or unrounded else nullcontext():  # an engine can still shard it
                transformer, missing = self._whole(model_class, config, dtype, in_4bit and not unrounded, options)
                if "key_mapping" not in options:
                    keep_extras(transformer, self.location, self.weights, template)
                transformer = self._merged(transformer, updates[:unrounded])
                if in_4bit:
                    adopt_quantised(transformer, outline)
                    quantise(transformer, dtype)
                for update in filter(None, updates[unrounded:]):
                    update.merge_into(transformer)
            missing = [name for name in missing if not any(adapter.has(name) for adapter in self.adapters)]
            if not in_4bit and (finer := self.saved_dtype(dtype)) != dtype:
                with without_zero3():
                    as_stored, _ = self._whole(model_class, copy.deepcopy(config), finer, False, options)
                    as_stored = self._merged(as_stored, updates)
                keep_stored_weights(transformer, as_stored, missing, self.dithers, was_merged=bool(updates))
            # PEFT puts an adapter only on a whole model, so a new one takes in the last, if that is plain LoRA.
            last = updates[-1] if updates else None
            depth = len(self.adapters) - bool(last)
            start = Start(_from_anywhere(self.locations[depth]), self._weights_fingerprint(depth), last or Update())
        return transformer, missing, start

    @contextmanager
    def explaining(self, problem: str) -> Iterator[None]:
        """Whatever fails within is a UserError about this model."""
        try:
            yield
        except (UserError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a damaged file surfaces as whatever its parser trips over
            logger.debug("Loading %s failed", self.name, exc_info=True)
            advice = f"Give {self.flag} a Hub name or the folder of a saved model."
            if isinstance(error, OSError) and "safetensors" in str(error) and not self.allow_pickle:
                advice = "If its weights are in a .bin file and you trust it, pass --allow_pickle."
            elif "custom code" in str(error):
                advice = "Code that comes with a model is never run; use a model that Transformers supports."
            name = f"{self.name}, an adapter on {self.location}," if self.adapters else self.name
            raise UserError(f"The model {name} {problem}: {first_line(error).rstrip('.')}. {advice}") from None

    def _whole(
        self, model_class: Any, config: Any, dtype: torch.dtype, for_4bit: bool, options: dict[str, Any]
    ) -> tuple[Any, list[str]]:
        reading = {
            "dtype": dtype,
            "trust_remote_code": False,
            "use_kernels": False,  # or Transformers fetches code from the Hub, and puts it in place of our layers
            "use_safetensors": None if self.allow_pickle else True,
            "output_loading_info": True,
        }
        quantization = self._quantization
        if quantization and for_4bit and quantization.get("load_in_4bit"):
            skipped = [*(quantization.get("llm_int8_skip_modules") or ()), "lm_head", "embed_out", "score"]
            config = copy.deepcopy(config)
            config.quantization_config = quantization | {"llm_int8_skip_modules": skipped}
            reading["device_map"] = {"": "cpu"}
        elif quantization:
            if not self._has_dequantised:
                method = quantization["quant_method"]
                logger.info("  %s is dequantised from %s to %s", self.name, method, str(dtype).removeprefix("torch."))
                self._has_dequantised = True
            stored = (classifier_class if self.classifies else language_class)(self.config)
            model, report = load_dequantised(stored, model_class, self.location, config, quantization, reading, options)
            return model, sorted(report["missing_keys"])
        elif for_4bit:
            reading["dtype"] = "auto"  # the weights then stay in their mapped files until each is quantised
        model, report = model_class.from_pretrained(self.location, config=config, **reading, **options)
        return model, sorted(report["missing_keys"])

    def _merged(self, transformer: Any, updates: list[Update | None]) -> Any:
        """With as many of the first adapters as there are `updates`."""
        for adapter, update in zip(self.adapters, updates, strict=False):
            if update:
                update.merge_into(transformer)
            else:
                transformer = adapter.merged_by_peft(transformer)
        return transformer

    def _weights_fingerprint(self, depth: int) -> str:
        return fingerprint([*self.weights, *(adapter.weights for adapter in self.adapters[:depth])])

    def _check_bases(self) -> None:
        for depth, adapter in enumerate(self.adapters):
            if adapter.base_fingerprint and adapter.base_fingerprint != self._weights_fingerprint(depth):
                raise UserError(
                    f"The adapter {adapter.location} was trained on other weights than {self.locations[depth]} has. "
                    "Put them back, or name their new place as base_model_name_or_path in its adapter_config.json."
                )


def _from_anywhere(location: str) -> str:
    return full_path(location) if Path(location).is_dir() else location
