"""What the objectives with a textual head share."""

from pipeline.config import ModelConfig
from pipeline.model.objectives.base import Objective, Vocabulary
from pipeline.model.textual import TextualHead


class TextualObjective(Objective):
    directions: tuple[str, ...]
    """The names of its decoders."""
    causal = True

    def __init__(self, model: ModelConfig, vocabulary: Vocabulary) -> None:
        super().__init__(model, vocabulary)
        self.head = TextualHead(
            self.directions,
            causal=self.causal,
            channels=self.backbone.channels,
            vocab_size=vocabulary.size,
            max_tokens=vocabulary.max_tokens,
            width=model.width,
            depth=model.depth,
            dropout=model.dropout,
            init_std=model.init_std,
        )

    def undecayed(self) -> set[str]:
        return {f"head.{name}" for name in self.head.undecayed()}
