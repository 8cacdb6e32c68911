"""What a recipe may say."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PlainSerializer, PositiveInt, model_validator

from parelm.core.config import Config, OneOrMany, ProperFraction
from parelm.data.tokenizer_training import TokenizerConfig
from parelm.exporters.exporting import ExportFormat
from parelm.models.base import MODELS, ModelConfig
from parelm.recipes.budget import BudgetConfig
from parelm.report.measuring import ReportConfig
from parelm.training.checkpoints import CheckpointConfig
from parelm.training.config import TrainingConfig
from parelm.training.metrics import LoggingConfig
from parelm.training.precision import PrecisionName


def _read_model(value: Any) -> Any:
    return value if value is None or isinstance(value, str) else MODELS.parse(value)


def _write_model(value: Any) -> Any:
    return value.model_dump(mode="json") if isinstance(value, ModelConfig) else value


class DataConfig(Config):
    path: str | None = None
    valid: str | None = None
    test: str | None = None
    text_field: str | None = None
    hold_out: Annotated[ProperFraction, Field(gt=0)] = 0.05  # Used when there is no validation split.
    tokenizer: TokenizerConfig = TokenizerConfig()
    context: PositiveInt = 256


class StageConfig(TrainingConfig):
    """`model` describes a new model, or names an earlier stage, a folder or a hub model to go on from."""

    name: str = Field(pattern=r"^\w[\w-]*$")
    model: Annotated[
        ModelConfig | str | None, BeforeValidator(_read_model), PlainSerializer(_write_model)
    ] = None
    context: PositiveInt | None = None
    compare_with: str | None = None  # An earlier stage. By default the one that it continues or learns from.


class Recipe(Config):
    seed: NonNegativeInt = Field(0, lt=1 << 32)
    device: str = "auto"
    precision: PrecisionName = "auto"
    fit_steps: PositiveInt | None = None
    data: DataConfig = DataConfig()
    stages: list[StageConfig] = Field(min_length=1)
    export: Annotated[list[ExportFormat], OneOrMany] = Field(default_factory=list)
    budget: BudgetConfig | None = None
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()
    report: ReportConfig = ReportConfig()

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
            for source in (self.start_of(index), *stage.objective.models()):
                if source in names[index:]:
                    raise ValueError(f"stage '{stage.name}' needs '{source}', which has not run by then")
            if stage.compare_with not in (None, *names[:index]):
                raise ValueError(f"stage '{stage.name}': compare_with must name an earlier stage")
        return self

    @property
    def stage_names(self) -> list[str]:
        return [stage.name for stage in self.stages]

    def start_of(self, index: int) -> ModelConfig | str:
        return self.stages[index].model or self.stages[index - 1].name

    def context_of(self, stage: StageConfig) -> int:
        return stage.context or self.data.context

    def outside_models(self) -> list[str]:
        """The folders and hub models that stages start from or learn from."""
        sources = [source for stage in self.stages for source in (stage.model, *stage.objective.models())]
        return list(
            dict.fromkeys(each for each in sources if isinstance(each, str) and each not in self.stage_names)
        )
