"""Decides whether a dataset's images have one label or several, and splits joined labels."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from pipeline.data.image_set import Entry, ImageSet, Reject, Sample
from pipeline.errors import UsageError, count_with_noun
from pipeline.io.storage import Location

log = logging.getLogger(__name__)

SEPARATORS = "|;, "
"""What may join the labels in a cell. A dataset uses one of them, the first that fits."""
MOST_MISTAKES = 0.02
"""If no larger a share of the images has several rows that disagree, those may be mistakes."""
MOST_UNLABELLED = 0.1
"""If a larger share of the images is marked as having no class, they are negative examples."""

_CHOICE = "Set labels.multilabel=true if an image can have several labels, and =false if not"


def settle_labels(
    splits: Sequence[ImageSet], root: Location, chosen: bool | None
) -> tuple[list[ImageSet], bool]:
    """Returns the splits with each image's final labels, and whether they are multi-label.

    `chosen` is the setting `labels.multilabel`. Raises UsageError if it is needed and not set.
    """
    splits, are_cells = list(splits), all(each.labels_are_cells for each in splits)
    if are_cells and chosen is not False and (mark := _separator(_labels(splits), root, chosen)):
        splits = _relabelled(splits, lambda own: [p for cell in own for p in _parts(cell, mark)])
        are_cells = False
    if _are_multi_hot(_labels(splits)):
        splits = _relabelled(splits, lambda own: [str(n) for n, on in enumerate(own) if on == "1"])
    elif any(len(own) > 1 for own in _labels(splits)):
        splits = _relabelled(splits, lambda own: sorted(set(own)))

    samples = [sample for each in splits for sample in each.samples()]
    several = [sample for sample in samples if len(sample.categories) > 1]
    if chosen is None and are_cells and 0 < len(several) <= max(1, MOST_MISTAKES * len(samples)):
        raise UsageError(
            f'{root} has rows that give "{several[0].source}" the labels '
            f"{list(several[0].categories)}. Only {count_with_noun(len(several), 'image')} of "
            f"{len(samples):,} got several, which may be a mistake. {_CHOICE}, which leaves such "
            "images out."
        )
    negatives = sum(not sample.categories for sample in samples)
    if chosen is None and (several or negatives > MOST_UNLABELLED * len(samples)):
        log.info(
            "%s is multi-label: of its %d images, %d have several labels and %d have none.",
            *(root, len(samples), len(several), negatives),
        )
        return splits, True
    if not chosen and (several or negatives):
        splits = [
            replace(each, entries=list(map(_with_one_label, each.entries))) for each in splits
        ]
    return splits, bool(chosen)


def _labels(splits: Sequence[ImageSet]) -> set[tuple[str, ...]]:
    """Returns the distinct labellings of the images."""
    return {sample.categories for each in splits for sample in each.samples()}


def _relabelled(
    splits: Sequence[ImageSet], change: Callable[[tuple[str, ...]], Sequence[str]]
) -> list[ImageSet]:
    """Returns the splits with each image's labels changed."""
    changed = []
    for split in splits:
        samples = [replace(s, categories=tuple(change(s.categories))) for s in split.samples()]
        classes = tuple(sorted({label for sample in samples for label in sample.categories}))
        changed.append(replace(split, entries=[*samples, *split.rejects()], classes=classes))
    return changed


def _with_one_label(entry: Entry) -> Entry:
    """Returns the entry, or a reject if it is a sample without exactly one label."""
    if isinstance(entry, Sample) and len(entry.categories) != 1:
        reason = f"it has {count_with_noun(len(entry.categories), 'label')}"
        return Reject(entry.source, reason, folder=entry.folder)
    return entry


def _are_multi_hot(labels: Collection[tuple[str, ...]]) -> bool:
    """True if all lists have a 0 or a 1 for each class, and so are no lists of class numbers."""
    lengths = set(map(len, labels))
    return len(lengths) == 1 and lengths != {1} and {n for own in labels for n in own} == {"0", "1"}


def _parts(cell: str, mark: str) -> list[str]:
    """Returns the labels that a separator joins in a cell."""
    return list(filter(None, map(str.strip, cell.split(mark))))


def _separator(labels: Collection[tuple[str, ...]], root: Location, chosen: bool | None) -> str:
    """Returns what joins several labels in the cells, or "" if each cell is one label."""
    cells = sorted({cell for own in labels for cell in own})
    has_repeated_rows = any(len(own) > 1 for own in labels)
    for mark in SEPARATORS.strip() if has_repeated_rows else SEPARATORS:
        example = next((cell for cell in cells if len(_parts(cell, mark)) > 1), None)
        is_joined = bool(example) and (chosen or _are_joined(cells, mark))
        if is_joined is None:
            raise UsageError(
                f'{root} has the label "{example}", which could be one class or the classes '
                f"{_parts(example or '', mark)}. {_CHOICE}."
            )
        if is_joined:
            return mark
    return ""


def _are_joined(cells: Sequence[str], mark: str) -> bool | None:
    """Judges whether a character joins labels, by how its parts recur. None if that is unclear.

    Labels recur alone, in other orders and in other company. The words of "barn owl" do not.
    """
    orders = Counter(map(frozenset, {tuple(_parts(cell, mark)) for cell in cells}))
    uses = Counter(part for own in orders for part in own)
    joined = [own for own in orders if len(own) > 1]
    if all(part.isdigit() for part in uses):
        return True

    def share(holds: Callable[[frozenset[str]], bool]) -> float:
        return sum(map(holds, joined)) / max(1, len(joined))

    def is_proven(own: frozenset[str]) -> bool:
        return orders[own] > 1 or all(frozenset([part]) in orders for part in own)

    def extends_another(own: frozenset[str]) -> bool:
        return is_proven(own) or any(own - {part} in orders for part in own)

    proven, extending = share(is_proven), share(extends_another)
    recurring = share(lambda own: any(uses[part] > 1 for part in own))
    if mark == " ":
        likely = share(lambda own: extends_another(own) and all(uses[part] > 1 for part in own))
        is_backed = proven >= 0.25 or len(orders) >= 2 * len(uses)  # unlike "polar fox", "fox"
        if len(joined) > 1 and likely >= 0.75 and is_backed:
            return True
        return None if likely >= 0.5 else False
    if mark == "," and any(", " in cell for cell in cells):  # as in "tench, Tinca tinca"
        return True if extending >= 0.75 else None if recurring >= 0.5 else False
    is_taxonomy = len({_parts(cell, mark)[-1] for cell in cells if cell.strip(mark)}) == len(cells)
    return True if extending >= 0.75 or (recurring >= 0.5 and not is_taxonomy) else None
