"""Whether a stage can fit its device, judged before anything of that size is allocated."""

import logging
import shutil
from contextlib import suppress

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from parelm.compression.calibration.activation_cache import CACHED_ABOVE
from parelm.compression.pruning.inherited import is_pruned_elsewhere
from parelm.compression.stack import trains_only_adapters
from parelm.core.devices import choose_device, memory_bytes
from parelm.core.errors import UserError
from parelm.core.files import size_on_disk
from parelm.core.units import format_bytes
from parelm.data.chat.packing import CPU_PASS_TOKENS
from parelm.data.stores.examples import ExampleStore, Store
from parelm.layers.activation_quantizer import ActivationQuantizer
from parelm.models.base import LanguageModel, ModelConfig
from parelm.models.blocks import BLOCK_BYTES, every_block
from parelm.models.io.placement import reclaimable_bytes
from parelm.models.io.weight_store import read_whole, reads_on_demand
from parelm.models.record import record_of
from parelm.models.weights import count_parameters
from parelm.recipes.schema import Recipe, StageConfig
from parelm.runner.run_folder import RunFolder
from parelm.runtimes.llamacpp import llama_cpp_installed

log = logging.getLogger(__name__)

_SURELY_FITS = 100_000_000  # Parameters.
# Both are the least that training can do with, so that a warning is never a false alarm.
_TRAINING_BYTES = 12  # A parameter, its gradient and one moment.
_STATES_IN_BLOCK = 8  # Tensors of the model's width that a block keeps for the backward pass.
_HOPELESS = 4  # Times the memory. Up to that, a system that grows its swap may still manage.

_MOST_CPU_ACTIVATIONS = 1.5e9


class _Large(Exception):
    pass


def build_if_it_fits(config: ModelConfig, vocab_size: int) -> LanguageModel:
    """A trial with no memory behind it takes seconds to set up, so only a model that turns out large has one."""
    sizes: list[int] = []

    def count(_: nn.Module, __: str, parameter: nn.Parameter) -> None:
        sizes.append(parameter.numel())
        if sum(sizes) > _SURELY_FITS:
            raise _Large

    # Any error that size did not cause comes again below.
    with suppress(_Large, RuntimeError, UserError), register_module_parameter_registration_hook(count):
        return config.build(vocab_size)
    try:
        with torch.device("meta"):
            needed = 4 * count_parameters(config.build(vocab_size))
    except (NotImplementedError, RuntimeError):  # It reads its own values as it is built.
        needed = 0
    if needed > (available := memory_bytes(torch.device("cpu"))):
        raise UserError(
            f"The model's weights alone take {format_bytes(needed)}, and this machine has "
            f"{format_bytes(available)}. Give it fewer layers or a smaller width."
        )
    return config.build(vocab_size)


def _available(device: torch.device) -> int:
    return memory_bytes(device) + reclaimable_bytes(device)


def checkpoints_activations(
    recipe: Recipe, stage: StageConfig, model: LanguageModel, train: Store, device: torch.device
) -> bool:
    if recipe.activation_checkpointing != "auto":
        return recipe.activation_checkpointing
    if stage.meta is not None or any(isinstance(module, ActivationQuantizer) for module in model.modules()):
        return False
    tokens = stage.batch_size * recipe.context_of(stage)
    if isinstance(train, ExampleStore):
        tokens = stage.batch_size * train.longest
        if train.content == "chats" and stage.pack and device.type == "cpu":
            tokens = min(tokens, max(CPU_PASS_TOKENS, train.longest))
    room = _MOST_CPU_ACTIVATIONS if device.type == "cpu" else memory_bytes(device) / 4
    return BLOCK_BYTES * len(every_block(model)) * model.width * tokens > room


def check_room_to_train(
    recipe: Recipe,
    stage: StageConfig,
    model: LanguageModel,
    row_tokens: int,
    device: torch.device,
    processes: int,
) -> None:
    weights = (
        _TRAINING_BYTES * count_parameters(model) // (processes if recipe.parallel.kind == "fsdp" else 1)
    )
    if trains_only_adapters(stage.methods):
        weights = sum(parameter.nbytes for parameter in model.parameters())
    kept = len(every_block(model)) * (1 if recipe.activation_checkpointing else _STATES_IN_BLOCK)
    activations = 2 * kept * model.width * row_tokens * stage.batch_size // processes
    if stage.steps != 0 and weights + activations > (available := _available(device)):
        remedy = "Use a smaller model, or several devices with parallel.kind=fsdp"
        if recipe.budget is not None:  # Its command has no keys to set.
            remedy = "A smaller --size or a smaller model needs less"
        elif activations > weights:
            remedy = "Lower batch_size and raise accumulation to match, or set activation_checkpointing=true"
        problem = f"needs at least {format_bytes(weights + activations)}, and {device} has {format_bytes(available)}"
        if weights + activations > _HOPELESS * available:
            raise UserError(f"It {problem}. {remedy}.")
        log.warning("'%s' %s. %s", stage.name, problem, remedy)


def load_what_is_held(model: LanguageModel, stage: StageConfig) -> None:
    """Keeping zeros, or formats that the stage's method does not set, writes to the weights at every step."""
    if reads_on_demand(model):
        record, (method,) = record_of(model), stage.methods
        others = record.quantized and record.quantized.keys() - method.formats(model).keys()
        if record.masks or others or (stage.keep_zeros and is_pruned_elsewhere(model)):
            read_whole(model)


def check_room_to_quantize(
    recipe: Recipe, stage: StageConfig, model: LanguageModel, folder: RunFolder
) -> None:
    (method,), device = stage.methods, choose_device(recipe.device)
    least, streams, packed, before = method.needs(model, device)
    fewer_tokens = f"Lower {method.kind}.tokens" if recipe.budget is None else "Calibrate less, with --quick"
    is_on_disk = device.type == "cpu" and streams > CACHED_ABOVE
    if (needed := max(before, least + (0 if is_on_disk else streams))) > (available := _available(device)):
        remedy = fewer_tokens if least < available else "Use a device with more, or a narrower model"
        if device.type != "cpu":
            remedy += ". Other programs may be using it, and --device cpu has the host's memory"
        raise UserError(
            f"Quantizing needs at least {format_bytes(needed)} of memory, and {device} has "
            f"{format_bytes(available)}. {remedy}."
        )
    # The stage's folder and the run's model, each export, and the float16 file against which an export is checked.
    files = {"gguf", "onnx"}.intersection(recipe.export)
    is_checked = "onnx" in files or ("gguf" in files and llama_cpp_installed())
    needed = (2 + len(files)) * packed + (2 * count_parameters(model) if is_checked else 0)
    remedy = "Make room"
    if is_on_disk and packed + streams > needed:
        needed, remedy = packed + streams, fewer_tokens
    saved = size_on_disk(folder.checkpoints) if folder.checkpoints.is_dir() else 0
    if needed > (free := shutil.disk_usage(folder.path).free + saved):
        raise UserError(
            f"The run needs at least {format_bytes(needed)} of disk, and {folder.path} has {format_bytes(free)} free. "
            f"{remedy}, or give an --out on another disk."
        )
