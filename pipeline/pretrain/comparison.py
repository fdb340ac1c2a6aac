"""Compares a trained backbone with the weights that its run started from, and picks the better."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from pipeline.config import Config
from pipeline.model.backbone import Backbone
from pipeline.model.formats.external import Tensors
from pipeline.pretrain.bootstrap import NO_SCORE, Score
from pipeline.pretrain.probes import CaptionProbe, ClusterProbe, LabelledProbe
from pipeline.pretrain.sample import CorpusSample
from pipeline.train.world import World

log = logging.getLogger(__name__)

CAPTION_PROBE, CLUSTER_PROBE = "caption_probe", "cluster_probe"

Scores = dict[str, Score]
"""By the probe's metric. The last one decides which weights are better."""


class Baseline:
    """Remembers and scores a model's starting backbone. Every rank makes one before step 1."""

    def __init__(
        self,
        backbone: Backbone,
        sample: CorpusSample,
        extract: Callable[[], Tensor],
        labelled: LabelledProbe | None,
        config: Config,
        world: World,
        to_beat: Tensors | None = None,
    ) -> None:
        """`extract` returns the sample's unit features, for the backbone's weights at that time.

        `to_beat` are the weights that count as the start, if they are not the backbone's own.
        """
        self.backbone, self.sample, self.extract = backbone, sample, extract
        self.labelled, self.config, self.world = labelled, config, world
        own = _copy_of_weights(backbone)
        self.weights = {name: to_beat[name].to(own[name]) for name in own} if to_beat else own
        self.caption_probe = CaptionProbe.of(sample)
        self._cluster_probe: ClusterProbe | None = None

    def score_start(self, features: Tensor | None = None) -> None:
        """Scores the starting backbone. `features` are the sample's, if they are known."""
        own = _copy_of_weights(self.backbone.eval())
        self.backbone.load_state_dict(self.weights)
        self.start_features = self.extract() if features is None else features
        self.scores = self._measure(self.start_features, 0)
        self.backbone.load_state_dict(own)
        for name, score in self.scores.items() if self.world.is_rank_zero else ():
            log.info("Before training, the %s is %.1f.", name.replace("_", " "), score.value)

    def choose(self, step: int) -> tuple["Comparison", Tensor]:
        """Gives the backbone, which has this step's weights, those that the run returns.

        With `probe.keep_start` they are the first of `adapt.strengths` that beats the start, or
        else the start. Returns the comparison, and the sample's features for those weights.
        """
        config, trained, tried = self.config, _copy_of_weights(self.backbone.eval()), []
        may_keep_start = config.probe.keep_start
        for strength in config.adapt.strengths if may_keep_start else (1.0,):
            for name, tensor in self.backbone.state_dict().items():
                if tensor.is_floating_point():
                    tensor.copy_(self.weights[name].lerp(trained[name], strength))
            features = self.extract()
            after = self._measure(features, step if strength == 1 else None)
            continues = config.init.continue_run
            tried.append(Comparison(self.scores, after, may_keep_start, continues, strength))
            if not tried[-1].keeps_start:
                return tried[-1], features
        self.backbone.load_state_dict(self.weights)
        return tried[0], self.start_features

    def score_features(self, features: Tensor) -> Scores:
        """Returns the scores that need no labels, on every rank. The start's must come first."""
        scores = {}
        if self.caption_probe and self.world.is_rank_zero:
            scores = {CAPTION_PROBE: NO_SCORE, CLUSTER_PROBE: NO_SCORE}
            if features.isfinite().all():
                self._cluster_probe = self._cluster_probe or ClusterProbe.of(self.sample, features)
                parts = features.tensor_split([self.sample.fitted])
                scores[CAPTION_PROBE] = self.caption_probe.score(*parts)
                scores[CLUSTER_PROBE] = self._cluster_probe.score(*parts)
        return self.world.broadcast(scores)

    def _measure(self, features: Tensor, step: int | None) -> Scores:
        """Returns the backbone's score on each probe. `step` is None for an average."""
        scores = self.score_features(features)
        if probe := self.labelled:
            scores[probe.metric] = probe.measure(self.backbone, step)
        return scores


def _copy_of_weights(backbone: Backbone) -> Tensors:
    """Returns a copy of the backbone's tensors."""
    return {name: tensor.clone() for name, tensor in backbone.state_dict().items()}


@dataclass(frozen=True)
class Comparison:
    """The probes' scores before and after training, and which weights the run returns."""

    before: Scores
    after: Scores
    may_keep_start: bool | Literal["auto"]
    """The setting `probe.keep_start`."""
    continues: str | None = None
    """The run whose backbone the starting weights are, with `init.continue_run`."""
    strength: float = 1.0
    """The share of the trained weights in the average with the start that `after` scores."""

    @property
    def keeps_start(self) -> bool:
        """True if the run returns its starting weights."""
        return bool(self.may_keep_start) and self._why_not_better() is not None

    def metrics(self) -> dict[str, float]:
        """Returns the scores of the start, and those without labels of the other backbones."""
        metrics = {f"start_{name}": score.value for name, score in self.before.items()}
        for name in (each for each in (CAPTION_PROBE, CLUSTER_PROBE) if each in self.before):
            returned = (self.before if self.keeps_start else self.after)[name]
            metrics[name], metrics[f"{name}_error"] = returned.value, returned.error
            metrics[f"trained_{name}"] = self.after[name].value
        return metrics

    def details(self) -> dict[str, Any]:
        """Returns the fields of `result.json` that say how training compares with the start."""
        lines = [
            f"{name.replace('_', ' ')} {before.value:.1f} before, {after.value:.1f} after "
            f"(standard error of the difference: {after.error_of_gain(before):.1f})"
            for name, before in self.before.items()
            for after in [self.after[name]]
        ]
        if self.keeps_start:
            source = f', from run "{self.continues}",' if self.continues else ""
            lines.append(
                f"The run kept the starting weights{source} as its backbone: "
                f"{self._why_not_better()}."
            )
        elif self.may_keep_start:
            mix = f", averaged with {1 - self.strength:.0%} of the start," * (self.strength < 1)
            lines.append(f"The score rose, so the trained weights{mix} are the run's backbone.")
        elif not lines:
            lines.append(f"The gain from training was not measured: {self._why_not_better()}.")
        deciding = list(self.before)[-1:]
        lower = any(self.after[name].value < self.before[name].value for name in deciding)
        return {
            "summary": lines,
            "kept_start": self.keeps_start,
            "below_start": lower and not self.keeps_start,
            "strength": 0.0 if self.keeps_start else self.strength,
        }

    def _why_not_better(self) -> str | None:
        """Returns why the trained weights do not count as better, or None if they do."""
        if not self.before:
            return "there are too few validation images, or no word that tells the images apart"
        name = list(self.before)[-1]
        before, after = self.before[name], self.after[name]
        if not self.after[CAPTION_PROBE if name == CLUSTER_PROBE else name].above_chance:
            return "the trained features predict the captions no better than chance"
        if self.may_keep_start == "auto":
            rose = after.value > before.value
            return None if rose else f"the {name.replace('_', ' ')} did not rise"
        if after.value - before.value <= after.error_of_gain(before):
            return f"the {name.replace('_', ' ')} did not rise by more than the standard error"
        return None
