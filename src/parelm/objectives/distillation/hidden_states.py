"""How far a student's hidden states are from its teacher's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def hidden_state_loss(student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
    """Each is the blocks' outputs and then the final states, as [tokens, width]. Summed over tokens.

    States are compared by direction, as the norms that read them do. A student with fewer blocks has no
    fixed counterparts, so each of its blocks is drawn toward the teacher's nearest.
    """
    ours, theirs = (
        functional.normalize(torch.stack(list(layers), 1).float(), dim=-1) for layers in (student, teacher)
    )
    if len(student) != len(teacher):
        nearest = (ours[:, :-1].detach() @ theirs[:, :-1].mT).argmax(-1, keepdim=True)
        theirs = torch.cat([theirs.take_along_dim(nearest, 1), theirs[:, -1:]], 1)
    return (ours - theirs).square().sum() / len(student)
