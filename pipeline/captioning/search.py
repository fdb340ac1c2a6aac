"""Beam search over a batch of images. No image's result depends on another's."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from pipeline.data.tokenizer import EOS, MASK, SOS, UNKNOWN

NEVER_WRITTEN = (UNKNOWN, SOS, MASK)


class Decoding(Protocol):
    """A model's state while it writes several prefixes for each of several images."""

    def next_log_probs(self, prefixes: Tensor) -> Tensor:
        """(images, beams, length) -> (images, beams, vocabulary). Each call is one token longer."""

    def keep(self, images: Tensor, parents: Tensor) -> None:
        """Go on with these images. parents: (images, beams), which earlier beam each extends."""


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]
    """Without the boundary tokens. Empty only if the model's output is not finite."""
    log_prob: float
    """Of the tokens and EOS."""


def beam_search(
    decoding: Decoding,
    images: int,
    device: torch.device,
    *,
    beam: int,
    max_tokens: int,
    length_penalty: float = 0.0,
) -> list[Hypothesis]:
    """Each step keeps an image's `beam` likeliest continuations, and sets aside those that end.

    The winner has the highest log-probability / length ** `length_penalty`. An image leaves the
    batch once none of its open prefixes can still win. `max_tokens` counts both boundary tokens.
    """
    longest = max_tokens - 1
    winners = torch.full((images, longest), EOS, device=device)
    winners_log_prob = torch.full((images,), -math.inf, device=device)
    winners_rank = winners_log_prob.clone()

    active = torch.arange(images, device=device)
    prefixes = torch.full((images, 1, 1), SOS, device=device)
    scores = torch.zeros(images, 1, device=device)
    for length in range(1, longest + 1):
        totals = scores[..., None] + decoding.next_log_probs(prefixes)
        _forbid(totals, first=length == 1, last=length == longest)
        scores, picks = totals.flatten(1).topk(min(beam, totals[0].numel()))
        parents, tokens = picks // totals.shape[2], picks % totals.shape[2]
        prefixes = torch.cat([prefixes.take_along_dim(parents[..., None], 1), tokens[..., None]], 2)

        ended = tokens == EOS
        log_prob, place = scores.masked_fill(~ended, -math.inf).max(1)
        rank = log_prob / length**length_penalty
        (better,) = torch.where(rank > winners_rank[active])
        winners[active[better], :length] = prefixes[better, place[better], 1:]
        winners_log_prob[active[better]] = log_prob[better]
        winners_rank[active[better]] = rank[better]

        scores = scores.masked_fill(ended, -math.inf)
        (going_on,) = torch.where(scores.amax(1) / longest**length_penalty > winners_rank[active])
        if not len(going_on):
            break
        active, prefixes, scores = active[going_on], prefixes[going_on], scores[going_on]
        decoding.keep(going_on, parents[going_on])

    return [
        Hypothesis(row[: row.index(EOS)], total)
        for row, total in zip(winners.tolist(), winners_log_prob.tolist(), strict=True)
    ]


def _forbid(totals: Tensor, *, first: bool, last: bool) -> None:
    """Like every caption that the model has learnt from, one has some text and an end."""
    for token in (*NEVER_WRITTEN, EOS) if first else NEVER_WRITTEN:
        totals[..., token] = -math.inf
    if last:
        totals[..., EOS + 1 :] = -math.inf
