"""What a recipe may say."""

import re
import unicodedata
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
    model_validator,
)

from parelm.core.clock import Clock
from parelm.core.config import Config, Length, OneOrMany, ProperFraction
from parelm.core.errors import UserError
from parelm.data.batch import TaskName
from parelm.data.chat.template_text import check_switches
from parelm.data.labeled.scheme import InputsConfig
from parelm.data.readers.options import ReadOptions
from parelm.data.task_spec import is_labeled, spec_of
from parelm.data.tokenizers.pairs import PairsConfig
from parelm.data.tokenizers.training import TokenizerConfig
from parelm.exporters.registry import ExportFormat
from parelm.formats.gguf import FormatName
from parelm.models.base import MODELS, ModelConfig
from parelm.models.heads import AnyHead
from parelm.models.io.initial_weights import Init
from parelm.models.io.loading import load_task, own_folder
from parelm.models.io.positions import positions_of
from parelm.objectives.base import OBJECTIVES
from parelm.recipes.budget import BudgetConfig
from parelm.report.measuring import ReportConfig
from parelm.training.callbacks import CallbackPath
from parelm.training.checkpoints import CheckpointConfig
from parelm.training.compiling import Compiling
from parelm.training.config import TrainingConfig
from parelm.training.distributed.base import ParallelConfig
from parelm.training.metrics import LoggingConfig
from parelm.training.precision import PrecisionName

_USUAL_CONTEXT = 1024  # Of `auto`, for running text and for a model that states no limit.


def _read_model(value: Any) -> Any:
    return value if value is None or isinstance(value, str) else MODELS.parse(value)


def _write_model(value: Any) -> Any:
    return value.model_dump(mode="json") if isinstance(value, ModelConfig) else value


def _check_name(name: str) -> str:
    if not re.fullmatch(
        r"\w[\w-]*", "".join(character for character in name if unicodedata.category(character)[0] != "M")
    ):
        raise ValueError(f"'{name}' becomes a folder's name, so use only letters, digits, - and _")
    return name


def _saved_task(source: str, is_needed: bool) -> TaskName | None:
    """Of a folder of ours, or of a fine-tuned checkpoint. That takes seconds to ask, so only if it `is_needed`."""
    with suppress(UserError):
        if own_folder(source) is not None:
            return load_task(source)
        if is_needed and is_labeled(task := load_task(source)):
            return task
    return None


class DataConfig(ReadOptions):
    path: str | None = None
    """A file, a folder, a zip or a glob. `--data` sets it."""
    valid: str | None = None
    """The validation split, in place of any in `path`. `--valid` sets it."""
    test: str | None = None
    """The test split, in place of any in `path`. `--test` sets it."""
    unlabeled: str | None = None
    """More inputs of a labeled task, which `distill_encoder` also learns from."""
    replay: str | None = None
    """Other running text, which a causal model keeps training on so that it forgets less. It is refused with
    contiguous sampling, `tasks` and `distill_top_k`."""
    replay_share: ProperFraction = 0.2
    """Its share of the batches."""
    tasks: bool = False
    """Whether each file or subfolder of `path` is a task of its own, for meta-learning."""
    held_out_tasks: PositiveInt | str | list[str] | None = None
    """Tasks that a meta-trained model adapts to for the report: a folder of further ones, or the names or a count
    of some of `path`'s."""
    support: PositiveInt | None = None
    """The number of examples of each held-out task that the model adapts on."""
    hold_out: ProperFraction = 0.05
    """The share that is held out if there is no validation split."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    """Which tokenizer, and how it is changed."""
    context: Length = 256
    """The most tokens in a window or an example, or `auto`. That is the model's limit with `layout: chats`, and
    otherwise at most 1,024. By default `auto` with `layout: chats`, a trained encoder's own length under a head,
    and otherwise 256."""
    chat_template: str | None = None
    """`chatml` or a Jinja file, in place of the model's own."""
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(check_switches)] = Field(
        default_factory=dict
    )
    """The template's own switches, such as `{enable_thinking: false}`. Every export keeps them."""
    pairs: PairsConfig = PairsConfig()
    """How an encoder-decoder's sources and targets are encoded."""
    inputs: InputsConfig = InputsConfig()
    """What a parser or a dialogue model reads."""
    workers: NonNegativeInt = Field(0, le=1 << 10)
    """Threads that tokenize and prefetch. They change no batch."""


class StageConfig(TrainingConfig):
    name: Annotated[str, AfterValidator(_check_name)]
    """It names the stage's folder, and stands for its model in later stages. By default `stage-N`."""
    model: Annotated[
        ModelConfig | str | None, BeforeValidator(_read_model), PlainSerializer(_write_model)
    ] = None
    """A new model, an earlier stage, a folder or a hub name. By default, the previous stage."""
    head: AnyHead | None = None
    """Makes the model the body of a task model. A bare kind keeps a fine-tuned checkpoint's own head."""
    init: Init | None = None
    """Weights for a new model to start from."""
    prime: bool = True
    """Whether a new Llama-style model's weights start from its text's statistics, and not from noise."""
    context: Length | None = None
    """By default, `data.context`. It becomes the saved model's, if the stage trains."""
    keep_context: bool = False
    """Whether the saved model keeps the context that it came with instead."""
    keep_zeros: bool = True
    """Whether the zeros of a checkpoint that another tool pruned stay zero."""
    compare_with: str | None = None
    """The earlier stage that the report sets it against. By default, the one that it continues or learns from."""
    only_if_behind: NonNegativeFloat | None = None
    """The stage runs only if the previous stage scored more than this below the stage that `model` names, on the
    validation data. Otherwise it passes the previous stage's model on."""

    @model_validator(mode="after")
    def _check_init(self) -> Self:
        if self.init is not None and not isinstance(self.model, ModelConfig):
            raise ValueError("'init' fills a model that the stage describes. Describe one, or drop it")
        if self.init is not None and self.init.at is not None and self.minutes is not None:
            raise ValueError("init.at counts steps, so give the stage's length in steps or epochs")
        return self

    @property
    def fine_tunes(self) -> bool:
        """Whether `init` gives it a whole trained model, and not a part or a run that is under way."""
        return self.init is not None and not (self.init.into or self.init.partial or self.init.at is not None)

    def steps_done(self, clock: Clock) -> int:
        done = 0 if self.init is None else clock.steps(self.init.done)
        if done and done >= clock.total:
            raise UserError(
                f"init.at is step {done}, and the stage has {clock.total}. Lengthen it, or drop init.at."
            )
        return done


class SourceGgufConfig(Config):
    """llama.cpp's 16-bit conversion of the model. The GGUF export is that file, with its matrices quantized."""

    file: str
    """The F16 or BF16 file."""
    unmatched: list[FormatName] = Field(default_factory=lambda: ["q8_0"])
    """Types for its matrices that match none of the model's. Each takes the first that fits its rows."""


class Recipe(Config):
    seed: NonNegativeInt = Field(0, lt=1 << 32)
    """Each stage derives its own seed from this and its name."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes CUDA, or else MPS. A single process uses the CPU if that fails
    a small test."""
    precision: PrecisionName = "auto"
    """`auto` is bf16 where the hardware is fast at it. Weights and evaluation stay in float32."""
    parallel: ParallelConfig = ParallelConfig()
    """How several processes share the training."""
    activation_checkpointing: bool | Literal["auto"] = False
    """Recompute each block in the backward pass, which quantized activations rule out. `auto` does so if
    activations would exceed 1.5 GB on a CPU, or a quarter of a GPU."""
    compile: Compiling = "auto"
    """`torch.compile` of the blocks. `auto` does so on CUDA, for long stages on running text."""
    fit_steps: PositiveInt | None = None
    """Rescales each stage that trains, and its schedules, to so many steps. `--steps` sets it."""
    data: DataConfig = DataConfig()
    """The data, and how it is read and tokenized."""
    stages: list[StageConfig] = Field(min_length=1)
    """They run in order."""
    export: Annotated[list[ExportFormat], OneOrMany] = Field(default_factory=list)
    """The files to write of the last stage's model."""
    source_gguf: SourceGgufConfig | None = None
    """llama.cpp's conversion of the model, to export in place of parelm's own file. The recipe may then only apply
    `gptq`."""
    budget: BudgetConfig | None = None
    """The limit on an export's size. `shrink` and `distill` also record their flags here."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    """When checkpoints are saved."""
    logging: LoggingConfig = LoggingConfig()
    """What is logged."""
    report: ReportConfig = ReportConfig()
    """What the report measures."""
    callbacks: Annotated[list[CallbackPath], OneOrMany] = Field(default_factory=list)
    """Your functions, as `module:function`, which are called after each step."""

    @model_validator(mode="before")
    @classmethod
    def _name_stages(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("stages"), list):
            stages = [
                {"name": f"stage-{number}", **stage} if isinstance(stage, dict) else stage
                for number, stage in enumerate(values["stages"], start=1)
            ]
            return values | {"stages": stages}
        return values

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if self.stages[0].model is None:
            raise ValueError("the first stage needs a model. Describe one, or give --model")
        names = self.stage_names
        for index, stage in enumerate(self.stages):
            if stage.name.lower() in [name.lower() for name in names[:index]]:
                raise ValueError(f"two stages are named '{stage.name}'. Rename one")
            for source in (self.start_of(index), *stage.objective.models(), stage.init and stage.init.source):
                if source in names[index:]:
                    raise ValueError(f"stage '{stage.name}' needs '{source}', which has not run by then")
            if stage.compare_with not in (None, *names[:index]):
                raise ValueError(f"stage '{stage.name}': compare_with must name an earlier stage")
            if stage.only_if_behind is not None and stage.model not in names[: max(0, index - 1)]:
                raise ValueError(
                    f"stage '{stage.name}': with only_if_behind, name a stage before the last as its model"
                )
        return self

    @model_validator(mode="after")
    def _migrate_plan(self) -> Self:
        """The plans that `shrink` stored before 0.8 kept the model's context without saying so."""
        if self.budget and self.budget.estimate and not self.budget.estimate.stages:
            self.stages[:] = [stage.model_copy(update={"keep_context": True}) for stage in self.stages]
        return self

    @model_validator(mode="after")
    def _check_learned_tokens(self) -> Self:
        teachers = {name for stage in self.stages for name in stage.objective.models()} - set(
            self.stage_names
        )
        if self.data.tokenizer.gains_tokens and teachers:
            raise ValueError(
                f"{min(teachers)} has never read the tokens that data.tokenizer adds, and so cannot teach. "
                "Fine-tune it in an earlier stage, and name that stage as the teacher"
            )
        return self

    @model_validator(mode="after")
    def _check_replay(self) -> Self:
        if self.data.replay is not None and self.data.tasks:
            raise ValueError("data.replay cannot work with data.tasks. Make that text one of the tasks")
        return self

    @model_validator(mode="after")
    def _check_meta_learning(self) -> Self:
        stages = [stage for stage in self.stages if stage.meta is not None]
        if self.data.held_out_tasks is not None and not stages:
            raise ValueError("data.held_out_tasks is for a stage with 'meta'. Add one, or drop it")
        if self.data.support is not None and self.data.held_out_tasks is None:
            raise ValueError("data.support is for data.held_out_tasks. Give those, or drop it")
        for stage in stages:
            obstacles = {
                "data.tasks: false": not self.data.tasks,
                "accumulation": stage.accumulation > 1,
                "precondition": stage.precondition > 0,
                "short_windows": stage.short_windows > 0,
                "contiguous sampling": stage.sampling == "contiguous",
                "precision: fp16": self.precision == "fp16",
                "activation_checkpointing": self.activation_checkpointing is True,
                "compile: true": self.compile is True,
                **{method.kind: not method.works_in_episodes() for method in stage.methods},
                stage.objective.kind: not stage.objective.works_in_episodes(),
            }
            if found := [name for name, present in obstacles.items() if present]:
                raise ValueError(
                    f"stage '{stage.name}' meta-learns, which cannot work with {found[0]}. Change that"
                )
        return self

    @model_validator(mode="after")
    def _choose_objectives(self) -> Self:
        """A stage that names none gets the plain one for its model, where the recipe shows what that is."""
        tasks: dict[str, TaskName] = {}
        for index, stage in enumerate(self.stages):
            start = self.start_of(index)
            if not isinstance(start, str):
                task: TaskName | None = start.task()
            else:
                is_stated = "objective" in stage.model_fields_set and len(stage.objective.tasks) == 1
                is_needed = stage.head is None and not is_stated
                task = tasks.get(start) if start in self.stage_names else _saved_task(start, is_needed)
            task = task if stage.head is None else stage.head.task
            if "objective" in stage.model_fields_set:
                task = task or next(iter(stage.objective.tasks), None)
            elif task is not None:
                self.stages[index] = stage.model_copy(
                    update={"objective": OBJECTIVES.parse(spec_of(task).objective)}
                )
            if task is not None:
                tasks[stage.name] = task
        return self

    @model_validator(mode="after")
    def _choose_method_defaults(self) -> Self:
        for index, stage in enumerate(self.stages):
            if isinstance(self.start_of(index), str) or stage.fine_tunes:
                stage.methods[:] = [method.for_trained_model() for method in stage.methods]
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _choose_context(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """With `auto`, a conversation may be as long as the models can read, since it costs only its own length."""
        data = values.get("data") if isinstance(values, dict) else None
        if not isinstance(data, dict):
            return validate(values)
        is_chats = data.get("layout") == "chats"
        if data.get("context", "auto" if is_chats else None) != "auto":
            return validate(values)
        recipe = validate(values | {"data": data | {"context": _USUAL_CONTEXT}})
        has_new_model = any(isinstance(stage.model, ModelConfig) for stage in recipe.stages)
        limits = [_USUAL_CONTEXT] if has_new_model or not is_chats else []
        for source in recipe.outside_models():
            with suppress(
                UserError
            ):  # Opening that model says what is wrong, unless the run no longer needs it.
                limits.append(positions_of(source, _USUAL_CONTEXT))
        chosen = recipe.data.model_copy(update={"context": min(limits, default=_USUAL_CONTEXT)})
        chosen.model_fields_set.remove("context")
        return recipe.model_copy(update={"data": chosen})

    @property
    def stage_names(self) -> list[str]:
        return [stage.name for stage in self.stages]

    def start_of(self, index: int) -> ModelConfig | str:
        start = self.stages[index].model or self.stages[index - 1].name
        if isinstance(start, str):
            return start
        lengths = [self.data.pairs.source_length, self.data.pairs.target_length]
        lengths += [
            length for stage in self.stages for length in (self.context_of(stage), stage.validation.context)
        ]
        return start.for_context(max(length or 0 for length in lengths))

    def context_of(self, stage: StageConfig) -> int:
        return stage.context or self.data.context

    def outside_models(self) -> list[str]:
        """The folders and hub models that stages start from or learn from."""
        sources = [source for stage in self.stages for source in (stage.model, *stage.objective.models())]
        sources += [stage.init.source for stage in self.stages if stage.init and stage.init.file is None]
        return list(
            dict.fromkeys(
                source for source in sources if isinstance(source, str) and source not in self.stage_names
            )
        )
