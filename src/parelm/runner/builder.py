"""Builds the parts of a stage. Training and the preflight both get them here, so they cannot drift apart."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

from parelm.core.clock import Clock
from parelm.core.errors import UserError
from parelm.core.group import Group
from parelm.data.stores.examples import ExampleStore
from parelm.data.stores.tokens import TokenStore
from parelm.data.streams import Stream
from parelm.models.base import LanguageModel, ModelConfig
from parelm.models.io.folder import Bundle
from parelm.models.native.priming import can_prime, prime
from parelm.models.record import tuning_of
from parelm.models.surgery.vocabulary import untrained_tokens
from parelm.models.task_model import with_head
from parelm.recipes.schema import Recipe, StageConfig
from parelm.runner.corpus import Corpus
from parelm.runner.dataloaders import StageData


@dataclass(frozen=True)
class StageBuilder:
    """The last three fields are all that differs between training and the preflight."""

    recipe: Recipe
    corpus: Corpus
    index: int
    # From the name of an earlier stage or an outside model. The stage may change what it gets.
    open_model: Callable[[str], Bundle]
    new_model: Callable[[ModelConfig, int], LanguageModel]  # From a config and the vocabulary's size.
    priming_group: Group | None  # None skips priming, which reads the training text and changes only values.

    @property
    def stage(self) -> StageConfig:
        return self.recipe.stages[self.index]

    @property
    def start(self) -> str | ModelConfig:
        return self.recipe.start_of(self.index)

    @property
    def context(self) -> int:
        return self.recipe.context_of(self.stage)

    @property
    def seed(self) -> int:
        """By name, so that adding a stage leaves the others as they were."""
        return zlib.crc32(f"{self.recipe.seed}/{self.stage.name}".encode())

    def bundle(self) -> Bundle:
        """The stage's model, with its initial weights and head, and the context that it came with."""
        stage, start, tokenizer = self.stage, self.start, self.corpus.tokenizer
        if isinstance(start, str):
            opened = self.open_model(start)
            model, context = opened.model, opened.context
            if isinstance(train := self.corpus.train, ExampleStore) and train.content == "chats":
                self._note_untrained_tokens(opened, train.added_ids)
                if model.max_context is None and stage.steps != 0:  # It reads as far as it was trained to.
                    context = max(context, train.longest)
        else:
            model, context = self.new_model(start, tokenizer.vocab_size), self.context
        if stage.init is not None:
            stage.init.apply(model, None if stage.init.file else self.open_model(stage.init.source).model)
        is_untrained = stage.init is None and not isinstance(start, str)
        if is_untrained and stage.prime:
            self._prime(model)
        for method in stage.methods:
            if method.needs_new_model and not is_untrained:
                raise UserError(f"{method.kind} would undo earlier training. Use it only on a new model.")
        return Bundle(with_head(model, stage.head, tokenizer), tokenizer, context)

    def _note_untrained_tokens(self, opened: Bundle, ids: list[int]) -> None:
        """Adapters leave the embedding and the head frozen, so they must be told which rows to train."""
        if ids and any(method.adds_adapters for method in self.stage.methods):
            tuning = tuning_of(opened.model)
            tuning.new_tokens = sorted({*tuning.new_tokens, *untrained_tokens(opened, ids)})

    def _prime(self, model: LanguageModel) -> None:
        train = self.corpus.train
        if self.priming_group is not None and isinstance(train, TokenStore) and can_prime(model):
            prime(model, train.ids, self.context, self.priming_group)

    def data(self, model: LanguageModel) -> StageData:
        return StageData(self.stage, model, self.corpus, self.context, self.recipe.data.replay_share)

    def stream(self, data: StageData) -> Stream:
        return data.stream(self.seed)

    def clock(self, data: StageData, stream: Stream) -> Clock:
        """Set to the step at which the stage begins, which `init.at` may move."""
        clock = data.clock(stream, self.recipe.fit_steps)
        clock.step = self.stage.steps_done(clock)
        return clock
