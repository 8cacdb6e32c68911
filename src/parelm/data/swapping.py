"""Batches of conversations whose quoted values are swapped afresh each time that they are read."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from parelm.core.errors import UserError
from parelm.data.batch import Batch
from parelm.data.chat.quotes import Swapper
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import Collator, content_of
from parelm.data.stores.examples import AS_WRITTEN, ExampleStore, Store
from parelm.data.tokenizers.base import Tokenizer


class SwappingCollator(Collator):
    def __init__(
        self, store: Store, tokenizer: Tokenizer, answers_only: bool, packs: bool, share: float
    ) -> None:
        if content_of(store) != "chats" or not (store.folder / AS_WRITTEN).is_file():
            raise UserError("swap_values is for conversations that are not prepared shards. Drop it.")
        super().__init__("causal", store, tokenizer, None, answers_only, packs)
        assert isinstance(store, ExampleStore)
        self._chats_store, self._template, self._share = store, ChatTemplate(tokenizer), share

    @cached_property
    def _swapper(self) -> Swapper:
        return Swapper(self._chats_store.items())

    def of_examples(self, numbers: Sequence[int], generator: np.random.Generator) -> Batch:
        store, rows, answers = self._chats_store, [], []
        for number in numbers:
            ids, trained = (column[number] for column in store.columns)
            swapped = self._swapper.swapped(number, self._share, generator)
            found = [] if swapped is None else self._template.rows(swapped)
            # The stage was built for rows no longer than the store's.
            if len(found) == 1 and len(found[0].ids) <= store.longest:
                ids, trained = np.array(found[0].ids), np.array(found[0].trained)
            rows.append(ids)
            answers.append(trained)
        return self._chats(rows, answers)
