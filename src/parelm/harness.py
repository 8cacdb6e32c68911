"""The model `parelm` for lm-evaluation-harness. Import this to register it, or run it as the harness."""

from collections.abc import Iterator
from typing import Any

import torch

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.task_spec import spec_of
from parelm.inference.generate import Sampling, continue_ids, detokenized
from parelm.runtimes.opening import ModelSource, open_runtime

try:
    import lm_eval.models  # noqa: F401  The harness lists its own models only while it knows of no other.
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(f'{missing}. Install the harness with: pip install "parelm[harness]"') from None

from tqdm import tqdm

_LONGEST_DEFAULT_CONTEXT, _GENERATED_TOKENS = 2048, 256
_KNOWN_SETTINGS = {"until", "max_gen_toks", "max_new_tokens", "do_sample", "temperature", "top_k", "top_p"}


@register_model("parelm")
class HarnessModel(TemplateLM):  # type: ignore[misc]
    """`pretrained` is any causal model that `parelm eval` takes. Requests go one at a time, whatever the batch size."""

    def __init__(
        self,
        pretrained: ModelSource,
        device: str | None = None,
        max_length: int | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
    ) -> None:
        super().__init__()
        # The harness asks for cuda:0 unless it is told otherwise.
        self._runtime = runtime = open_runtime(
            pretrained, "auto" if device in (None, "cuda:0") else str(device)
        )
        if runtime.task != "causal":
            raise UserError(
                f"This is {spec_of(runtime.task).noun}, and the harness's tasks need a causal model."
            )
        self._name, self._codec = str(pretrained), runtime.codec
        self.max_length = int(
            max_length or min(runtime.max_context or runtime.context, _LONGEST_DEFAULT_CONTEXT)
        )
        # Of a prompt with what is generated. Unlike a window that is scored, it costs only what is used.
        self._longest_text = int(max_length or runtime.max_context or self.max_length)

    @property
    def eot_token_id(self) -> int:
        return self._codec.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._codec.start_id

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids, bos_id = self._codec.encode(string), self._codec.bos_id
        return ids if bos_id is None or add_special_tokens is False or ids[:1] == [bos_id] else [bos_id, *ids]

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without a generation prompt, the last message is the beginning of the answer."""
        asked, begun = (
            (chat_history, "") if add_generation_prompt else (chat_history[:-1], chat_history[-1]["content"])
        )
        return ChatTemplate(self._codec).prompt_text(Conversation("A task's chat", list(asked))) + begun

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        return [
            self._likelihood(context, wanted) for _, context, wanted in tqdm(requests, disable=disable_tqdm)
        ]

    def _likelihood(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        if not 0 < len(continuation) <= self.max_length:
            raise UserError(
                f"A continuation has {len(continuation)} tokens, and max_length is {self.max_length}."
            )
        ids, wanted = [*context, *continuation][-self.max_length - 1 : -1], torch.tensor(continuation)
        log_probs = self._runtime.last_logits(ids, len(wanted)).float().log_softmax(-1)
        return float(log_probs.gather(1, wanted[:, None]).sum()), torch.equal(log_probs.argmax(1), wanted)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> Iterator[tuple[list[int], list[int]]]:
            found = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return map(make_disjoint_window, found)

        return [
            sum(self._likelihood(*window)[0] for window in windows(request.args[0]))
            for request in tqdm(requests, disable=disable_tqdm)
        ]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        return [self._generated(*request.args) for request in tqdm(requests, disable=disable_tqdm)]

    def _generated(self, prompt: str, settings: dict[str, Any]) -> str:
        if unknown := settings.keys() - _KNOWN_SETTINGS:
            raise UserError(
                f"The task generates with {min(unknown)}, which parelm does not apply. Leave it out."
            )
        until = settings.get("until") or []
        stops = [until] if isinstance(until, str) else list(filter(None, until))
        samples = settings.get("do_sample", bool(settings.get("temperature")))
        most = settings.get("max_gen_toks") or settings.get("max_new_tokens") or _GENERATED_TOKENS
        # A task's limit is far more than most answers take, so the prompt gives way only to a usual one.
        reserved = min(most, _GENERATED_TOKENS, self._longest_text // 2)
        ids = self.tok_encode(prompt)[reserved - self._longest_text :] or [self.prefix_token_id]
        sampling = Sampling(
            max_tokens=max(1, min(most, self._longest_text - len(ids))),
            temperature=settings.get("temperature", 1.0) if samples else 0,
            top_k=settings.get("top_k", 0),
            top_p=settings.get("top_p", 1.0),
            seed=int(torch.randint(1 << 31, ())),  # The harness seeds PyTorch.
        )
        text = ""
        for piece in detokenized(
            self._codec, continue_ids(self._runtime, ids, sampling, self._codec.end_ids)
        ):
            text += piece
            if ends := [text.index(stop) for stop in stops if stop in text]:
                return text[: min(ends)]
        return text


if __name__ == "__main__":
    cli_evaluate()
