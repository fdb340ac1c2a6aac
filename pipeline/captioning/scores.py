"""CIDEr, BLEU and ROUGE-L, by pycocoevalcap."""

import logging
from collections.abc import Mapping, Sequence

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from pipeline.captioning.spice import spice_score
from pipeline.captioning.treebank import treebank_words
from pipeline.errors import UsageError

log = logging.getLogger(__name__)


def caption_scores(
    candidates: Mapping[str, str], references: Mapping[str, Sequence[str]], *, spice: bool = False
) -> dict[str, float | None]:
    """In percent, over the candidates' images, each of which has references."""
    written = {key: [_spaced(caption)] for key, caption in candidates.items()}
    expected = {key: [_spaced(caption) for caption in references[key]] for key in candidates}
    if not any(map(any, expected.values())):
        raise UsageError("The reference captions have no words. Give references with text.")
    cider = None
    if len(written) > 1:
        cider = Cider().compute_score(expected, written)[0]
    else:
        log.warning("CIDEr weighs words by their rarity among the images, so one image has none.")
    bleu = Bleu(4).compute_score(expected, written, verbose=0)[0]
    scores = {
        "CIDEr": cider,
        **{f"BLEU{n}": value for n, value in enumerate(bleu, 1)},
        "ROUGE_L": Rouge().compute_score(expected, written)[0],
        **({"SPICE": spice_score(expected, written)} if spice else {}),
    }
    return {name: None if value is None else 100 * float(value) for name, value in scores.items()}


def _spaced(caption: str) -> str:
    return " ".join(treebank_words(caption))
