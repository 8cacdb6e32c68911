"""Replies to a dialogue: from a dialogue model, or retrieved from other dialogues."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.data.batch import padded
from parelm.data.labeled.encoding import LabeledEncoder
from parelm.data.labeled.scheme import SPEAKERS, Dialogue
from parelm.inference.generate import Sampling, sample, seeded_generator
from parelm.models.io.folder import Bundle
from parelm.models.task_model import body_of

GREEDY = Sampling(temperature=0)


def reply_ids(bundle: Bundle, dialogue: Dialogue, turn: int, sampling: Sampling = GREEDY) -> Iterator[int]:
    model, encoder = bundle.model, LabeledEncoder(bundle.tokenizer, bundle.context)
    row, generator = encoder.reply(dialogue, turn).columns, seeded_generator(sampling)
    ids, segments, state, said = row["x"], row["segments"], None, list[int]()
    for _ in range(min(sampling.max_tokens, encoder.longest_reply)):
        with torch.no_grad():
            inputs, marks = torch.tensor([[ids], [segments]], device=model.device)
            output = model(inputs, state, remember=True, segments=marks)
            token = sample(model.next_log_probs(output)[0].cpu(), sampling, said, generator)
        if token == bundle.tokenizer.eos_id or token in bundle.tokenizer.end_ids:
            return
        yield token
        said.append(token)
        ids, segments, state = [token], segments[-1:], output.state


def reply_to(bundle: Bundle, dialogue: Dialogue, turn: int) -> str:
    return bundle.tokenizer.decode(reply_ids(bundle, dialogue, turn)).strip()


class Retriever:
    """The baseline that needs no training: what the speaker said after the most alike context of the support.

    A turn is the sum of its tokens' vectors: an encoder's last states, or any other model's embeddings.
    """

    def __init__(self, bundle: Bundle, support: Sequence[Dialogue]) -> None:
        self._bundle = bundle
        self.replies: dict[int, list[str]] = {}  # By speaker.
        contexts: dict[int, list[Tensor]] = {}
        for dialogue in support:
            later = zip(
                self._contexts(dialogue.turns), dialogue.turns[1:], dialogue.speakers[1:], strict=False
            )
            for context, reply, speaker in later:
                contexts.setdefault(speaker, []).append(context)
                self.replies.setdefault(speaker, []).append(reply)
        self._keys = {speaker: torch.stack(found) for speaker, found in contexts.items()}

    @torch.no_grad()
    def _contexts(self, turns: Sequence[str]) -> Tensor:
        """The direction of the dialogue after each turn."""
        model, tokenizer = body_of(self._bundle.model), self._bundle.tokenizer
        rows = [row[: model.max_context] or [tokenizer.eos_id] for row in tokenizer.encode_batch(turns)]
        ids, present = (
            tensor if tensor is None else tensor.to(model.device) for tensor in padded(rows, tokenizer.pad_id)
        )
        vectors = model.input_table()(ids)
        vectors = model.read_embedded(vectors, present).hidden if model.task == "masked" else vectors
        sums = (vectors if present is None else vectors * present[..., None]).sum(1)
        return torch.nn.functional.normalize(sums.cumsum(0), dim=1)

    def choices(self, dialogue: Dialogue, turn: int) -> list[str]:
        if (speaker := dialogue.speakers[turn]) not in self.replies:
            raise UserError(
                f"The support of the dialogue '{dialogue.id}' has no reply by the {SPEAKERS[speaker]}. Give more."
            )
        return self.replies[speaker]

    def reply_to(self, dialogue: Dialogue, turn: int) -> str:
        choices, context = self.choices(dialogue, turn), self._contexts(dialogue.turns[:turn])[-1]
        return choices[int((self._keys[dialogue.speakers[turn]] @ context).argmax())]
