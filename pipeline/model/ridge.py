"""Ridge regression, for the probes, `few-shot`, adaptation's targets and the search head."""

from collections.abc import Sequence

import torch
from torch import Tensor


def ridge(inputs: Tensor, outputs: Tensor, penalty: float) -> Tensor:
    """Returns the matrix (channels, outputs) that maps the rows of `inputs` to those of `outputs`.

    `outputs` may be sparse. The products have the inputs' dtype, and the system is solved in fp64.
    """
    is_wide = len(inputs) < inputs.shape[1]  # the smaller of two equivalent systems is solved
    gram = (inputs @ inputs.T if is_wide else inputs.T @ inputs).double()
    gram.diagonal().add_(penalty)
    by_output = outputs.to(inputs).t()
    if is_wide:
        return (by_output @ torch.linalg.solve(gram, inputs.double()).to(inputs)).T
    return torch.linalg.solve(gram, (by_output @ inputs).T.double()).to(inputs)


def ridge_with_bias(inputs: Tensor, outputs: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Returns the weight (outputs, channels) and the unpenalised bias, for `F.linear`."""
    outputs, mean = outputs.to(inputs), inputs.mean(0)
    weight = ridge(inputs - mean, outputs, penalty).T
    return weight, outputs.sum(0).to_dense() / len(inputs) - weight @ mean


def relative_penalty(inputs: Tensor, share: float) -> float:
    """Returns the penalty that is `share` times the mean eigenvalue of the inputs' Gram matrix."""
    return share * float(inputs.square().sum(0).mean()) + 1e-6


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """Returns the sparse outputs (labels, classes) of a classifier, for very many classes."""
    places = torch.stack([torch.arange(len(labels), device=labels.device), labels])
    ones = torch.ones(len(labels), device=labels.device)
    return torch.sparse_coo_tensor(places, ones, (len(labels), classes), check_invariants=True)


def multi_hot(labels: Sequence[Sequence[int]], classes: int) -> Tensor:
    """Returns the sparse outputs (images, classes) of images with any number of labels."""
    pairs = [(row, label) for row, own in enumerate(labels) for label in own]
    places, size = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T, (len(labels), classes)
    return torch.sparse_coo_tensor(places, torch.ones(len(pairs)), size, check_invariants=True)
