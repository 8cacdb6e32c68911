"""How long the steps of a plan take on this machine.

Work is counted in forward passes of one token through one parameter, which are timed. What does not run on
the device, such as packing and writing, is counted by the parameter. Both were fitted on CPU runs of
models with 135M and 1.7B parameters.
"""

import math
import time
from dataclasses import dataclass

import torch

from parelm.compression.calibration.base import head_tokens, widest_input
from parelm.compression.calibration.written_text import ROW_TOKENS, rows_at_once
from parelm.compression.quantization.gptq import sensitivity_tokens
from parelm.models.base import LanguageModel
from parelm.models.blocks import blocks_of
from parelm.models.io.weight_store import reads_on_demand
from parelm.models.task_model import TaskModel
from parelm.models.weights import count_parameters
from parelm.report.measuring import STREAMING_ROOM
from parelm.tasks.language.causal import SHORT_SAMPLE

# Passes for each token that a step is given.
_BLOCK_PASSES, _SENSITIVITY_PASSES, _WRITING_PASSES = 4.4, 4.8, 1.3
FILE_PASSES = 1.5  # A runtime's integer kernels are made for one token, and read a prompt more slowly.
PRUNING_PASSES = 2.6  # Through the original.
TRAINING_PASSES = 3.8
CHAT_TRAINING_PASSES = 6.0  # Attention also reads each chat's shared opening, and short rows suit it badly.

_QUANTIZING_SECONDS = 0.1e-6  # A parameter.
_FACTORING_PASSES = 0.65  # For each input of the widest layer, whatever the tokens.
# A codebook's search takes as much longer as so many tokens do. Such formats take over between these bits a weight.
_CODEBOOK_PASSES, _CODEBOOK_BITS = 2000, (4.2, 3.4)
_EXPORT_SECONDS = 0.08e-6  # A parameter, to write the file and its twin and to compare them.
# A parameter, to save a model and to load and inspect it. One that reads its weights on demand is never loaded.
_FILE_SECONDS, _STREAMED_FILE_SECONDS = 0.04e-6, 0.01e-6
_TIMED_TOKENS = 1500
_LARGE = 500_000_000  # Parameters.
_DECODED_TOKENS = 300  # For a model's speed and sample in the report.


def working_parameters(model: LanguageModel) -> int:
    """Those that a token passes through. With no head for the vocabulary, the embedding is only looked up."""
    return count_parameters(model) - (
        model.input_table().weight.numel() if isinstance(model, TaskModel) else 0
    )


@dataclass(frozen=True)
class Throughput:
    forward: float  # Seconds for a token through a parameter, in a batch.
    decoding: float  # The same for a token alone.
    decoded_tokens: int = _DECODED_TOKENS
    file_seconds: float = _FILE_SECONDS

    @classmethod
    @torch.no_grad()
    def of(cls, model: LanguageModel, context: int) -> "Throughput":
        def seconds(tokens: int) -> float:
            ids = torch.arange(tokens, device=model.device)[None] % model.vocab_size
            began, output = time.perf_counter(), model(ids)
            result = output.hidden if isinstance(model, TaskModel) else model.target_log_probs(output, ids)
            float(result.sum())  # Reading it waits for a GPU.
            return (time.perf_counter() - began) / tokens / working_parameters(model)

        # A large model that reads its weights on demand is not timed, and gives a short sample.
        is_streamed = reads_on_demand(model) and 4 * count_parameters(model) > STREAMING_ROOM
        decoding = min(seconds(1) for _ in range(3))
        is_large = working_parameters(model) > _LARGE  # Then one short pass takes seconds, and is steady.
        tokens = min(context, 256) if is_large else context
        forward = min(seconds(tokens) for _ in range(1 if is_large else 2))
        if reads_on_demand(model):  # Calibration reads a block once for all its tokens.
            forward = max(forward / 2, forward - decoding / tokens)
        return cls(forward, decoding, *((SHORT_SAMPLE, _STREAMED_FILE_SECONDS) if is_streamed else ()))

    def seconds(self, parameters: int, tokens: float, passes: float = 1.0) -> float:
        return self.forward * parameters * tokens * passes

    def tokens(self, parameters: int, seconds: float, passes: float = 1.0) -> int:
        return int(seconds / self.seconds(parameters, 1, passes))

    def quantizing(self, model: LanguageModel, size: float = math.inf) -> float:
        """What quantizing to that many bytes takes besides its passes over the text. That part runs on the CPU."""
        parameters, (most, least) = count_parameters(model), _CODEBOOK_BITS
        in_codebooks = min(1.0, max(0.0, (most - 8 * size / parameters) / (most - least)))
        return (
            self.seconds(working_parameters(model), widest_input(model), _FACTORING_PASSES)
            + self.seconds(parameters, in_codebooks, _CODEBOOK_PASSES)
            + (_QUANTIZING_SECONDS + _EXPORT_SECONDS) * parameters
        )

    def calibrating(self, model: LanguageModel, tokens: int, written: int = 0) -> float:
        """The passes of `gptq` over so many tokens, of which the model first writes some."""
        parameters, in_blocks = working_parameters(model), sum(map(count_parameters, blocks_of(model)))
        whole = (
            _SENSITIVITY_PASSES * sensitivity_tokens(tokens) + head_tokens(tokens) + _WRITING_PASSES * written
        )
        steps = ROW_TOKENS * math.ceil(written / ROW_TOKENS / rows_at_once(model))
        return (
            self.seconds(in_blocks, tokens, _BLOCK_PASSES)
            + self.seconds(parameters, whole)
            + self.decoding * parameters * steps
        )

    def reporting(self, models: list[int], tokens: int) -> float:
        """For models with these counts of parameters, each scored on `tokens` in all."""
        each = self.forward * tokens + self.decoding * self.decoded_tokens + self.file_seconds
        return each * sum(models)

    def timing_as_file(self, parameters: int) -> float:
        """The report writes the original for the file's runtime, and times both there."""
        tokens = _TIMED_TOKENS / (8 if parameters > _LARGE else 1)
        return self.file_seconds * parameters + self.seconds(parameters, tokens, 2 * FILE_PASSES)
