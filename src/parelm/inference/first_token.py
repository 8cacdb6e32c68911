"""The token after which a causal model reads a text well."""

import torch

from parelm.runtimes.base import Runtime

_PROBE = (
    "The river runs past the old mill, and then it turns toward the sea. In the spring the water is high, "
    "and the people of the town walk down to the bridge to look at it."
)
_MOST_HARM = 1.0  # Nats a token.


def first_token_id(runtime: Runtime) -> int:
    """The codec's own, unless that is an end token which the model never read first. Then it is a line break.

    Granite 4's loss doubles after such a token.
    """
    codec = runtime.codec
    probe, line_break = codec.encode(_PROBE)[: runtime.context], codec.encode("\n")[-1:]
    if codec.bos_id is not None or not line_break or not probe:
        return codec.start_id
    inputs = torch.tensor([[first, *probe[:-1]] for first in (codec.start_id, *line_break)])
    usual, other = runtime.losses(inputs, torch.tensor([probe] * 2))[0].mean(1).tolist()
    return line_break[0] if usual > other + _MOST_HARM else codec.start_id
