"""Makes a dataset of an existing one, its base, plus new shards. The base is only read."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pipeline.data.image_set import Filter, ImageSet
from pipeline.data.images.value_range import ValueRange, format_range
from pipeline.data.shards.manifest import DatasetFolder, Inherited, Split, shared_value_range
from pipeline.data.shards.read import MOST_HELD_OUT, Subset
from pipeline.data.sources.split_names import split_named
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Base:
    """The dataset that `--extend` names, with the splits that the new dataset takes from it."""

    dataset: DatasetFolder
    splits: dict[str, Split]

    @staticmethod
    def open(dataset: DatasetFolder, stored: Mapping[str, Split], name: str | None) -> Base | None:
        """Returns the base `name` of a dataset that has the `stored` splits; None without a name.

        Raises UsageError if the dataset exists with another base, or if the base cannot be read.
        """
        if name == dataset.name:
            raise UsageError(
                f'Dataset "{name}" stays as it is: --extend makes a new dataset. Give that one '
                "another --name."
            )
        recorded = next((split.extends for split in stored.values()), name)
        if recorded != name:
            now = f'extends "{recorded}"' if recorded else "extends no other"
            way_out = f"Pass --extend {recorded}" if recorded else "Leave out --extend"
            raise UsageError(
                f'Dataset "{dataset.name}" already exists, and {now}. {way_out}, or use another '
                "--name."
            )
        if name is None:
            return None
        for split in stored.values():
            dataset.owners(split)
        base = DatasetFolder(dataset.storage, name)
        splits = base.require_splits()
        if stored:  # the base may have gained splits since
            splits = {n: splits[n] for n in splits if n in stored and stored[n].inherited}
        found = Base(base, splits)
        found.require_readable()
        return found

    def require_readable(self) -> None:
        """Raises UsageError if the base, or a dataset that it needs, is no longer as it was."""
        for name in self.splits:
            self.dataset.owners(self.inherit(name, None))

    def keeping_validation(self, sources: Sequence[ImageSet], grown: str) -> list[ImageSet]:
        """Returns the sources with a split `val` renamed, so that validation stays the base's."""
        other = f"val-{grown}"
        if any(source.name == "val" for source in sources):
            log.warning(
                'The validation images of "%s" are kept, so the new ones become the split "%s". To '
                "validate on those, set data.val_split=%s.",
                *(self.dataset.name, other, other),
            )
        return [replace(each, name=other) if each.name == "val" else each for each in sources]

    def identity_of(self, name: str, own: str) -> str:
        """Returns the fingerprint of a split whose own shards have the fingerprint `own`.

        All the base's splits count, as they decide which new images are left out.
        """
        return fingerprint([own, name, {n: split.content for n, split in self.splits.items()}])

    def barred(self, name: str, drop_duplicates: bool) -> Iterator[tuple[Subset, str, Filter]]:
        """Yields the base's images that must not enter the new shards of a split.

        Each subset comes with the words that say where it is, and the filter that counts it.
        """
        of_base, subsets = f'dataset "{self.dataset.name}"', self._subsets
        if not _is_for_evaluation(name):
            for other in filter(_is_for_evaluation, subsets):
                yield subsets[other], f'in split "{other}" of {of_base}', "validation"
            if "train" in subsets and "val" not in subsets and self.splits["train"].captions:
                captioned, _ = subsets["train"].by_captions()
                _, held_out = captioned.hold_out(MOST_HELD_OUT)  # of any recipe
                yield held_out, f"which {of_base} may hold out for validation", "validation"
        if drop_duplicates and name in subsets:
            yield subsets[name], f"in {of_base}", "duplicates"

    def short_sides(self, guess: int | None) -> list[int]:
        """Returns each `--size` that the base's images were shrunk to; `guess` if it is unknown."""
        owners = (own for split in self.splits.values() for _, own in self.dataset.owners(split))
        return sorted({*filter(None, (o.short_side if o.surveyed else guess for o in owners))})

    def value_range(self, given: ValueRange | None) -> ValueRange | None:
        """Returns the base's value range, or else the given one. Refuses two that differ."""
        own = shared_value_range(self.splits)
        if own and given and given != own:
            raise UsageError(
                f'Dataset "{self.dataset.name}" has the value range {format_range(own)}. A '
                "dataset that extends it must use the same range. Leave out --value-range, or "
                "set data.value_range when you train."
            )
        estimates = (self._subsets[n].value_range for n in sorted(self.splits, key="train".__ne__))
        return own or given or next(filter(None, estimates), None)

    def inherit(self, name: str, own: Split | None) -> Split:
        """Returns a split of the new dataset: the base's of that name, then its `own` shards."""
        old = self.splits.get(name)
        if not old:
            assert own
            return replace(own, extends=self.dataset.name)
        inherited = list(old.inherited)
        if old.shards:
            count = sum(shard.images for shard in old.shards)
            inherited.append(Inherited(self.dataset.name, old.checksums, count))
        own = own or Split(
            identity=fingerprint(["inherited", old.identity]),
            origin=old.origin,
            generated=False,
            images=0,
            captions=0,
            rejected=0,
            rejected_captions=0,
            classes=[],
            shards=[],
            content=old.content,
        )
        return replace(
            own,
            generated=old.generated or own.generated,
            images=old.images + own.images,
            captions=old.captions + own.captions,
            classes=list(dict.fromkeys([*old.classes, *own.classes])),
            extends=self.dataset.name,
            inherited=inherited,
        )

    @cached_property
    def _subsets(self) -> dict[str, Subset]:
        """The base's splits."""
        return {name: Subset.of(self.dataset, split) for name, split in self.splits.items()}


def _is_for_evaluation(split: str) -> bool:
    """True for `val`, `dev`, `test`, and names such as `val2014` or `val-v2`."""
    return split_named(split).startswith(("val", "test"))
