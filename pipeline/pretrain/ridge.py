"""Ridge regression on frozen features, which fits all of a probe's classes or words at once."""

import numpy as np
import torch
from torch import Tensor

from pipeline.train.device import without_tf32


@without_tf32()
def ridge_predictions(
    fitted: Tensor, targets: np.ndarray, scored: Tensor, penalty: float
) -> np.ndarray:
    """Fits `targets` (images, outputs) from `fitted` features, and predicts them from `scored`.

    The intercept has no penalty. It computes on the features' device, and in their dtype.
    """
    mean, wanted = fitted.mean(0), torch.from_numpy(targets).to(fitted)
    centred = fitted - mean
    gram = (centred.T @ centred).double()
    gram.diagonal().add_(penalty)
    weights = torch.linalg.solve(gram, (centred.T @ wanted).double()).to(fitted.dtype)
    return ((scored - mean) @ weights + wanted.mean(0)).cpu().numpy()
