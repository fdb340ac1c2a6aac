"""Makes a dataset of an existing one, its base, plus new shards. The base is only read."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pipeline.config import DataConfig
from pipeline.data.images.value_range import ValueRange, format_range
from pipeline.data.shards.duplicates import StoredImages
from pipeline.data.shards.manifest import DatasetFolder, Inherited, Split
from pipeline.data.shards.read import MOST_HELD_OUT, Subset
from pipeline.data.shards.scaling import range_for
from pipeline.data.sources.listing import SourceSplit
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

    def keeping_validation(self, sources: Sequence[SourceSplit], grown: str) -> list[SourceSplit]:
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
        return fingerprint([own, name, {n: split.key.content for n, split in self.splits.items()}])

    def stored_images(self, name: str, drop_duplicates: bool, size: int | None) -> StoredImages:
        """Returns the base's images that must not enter the new shards of a split."""
        owners = (own for split in self.splits.values() for _, own in self.dataset.owners(split))
        # Release 0.1.0 did not record its --size. The new one is the best guess.
        sizes = (own.short_side if own.content else size for own in owners)
        stored, of_base = StoredImages(filter(None, sizes)), f'dataset "{self.dataset.name}"'
        if not _is_for_evaluation(name):
            for other in filter(_is_for_evaluation, self.splits):
                stored.add(self._subset(other), f'in split "{other}" of {of_base}', "validation")
            if "train" in self.splits and "val" not in self.splits:
                _, held_out = self._subset("train").hold_out(MOST_HELD_OUT)  # of any recipe
                stored.add(held_out, f"which {of_base} may hold out for validation", "validation")
        if drop_duplicates and name in self.splits:
            stored.add(self._subset(name), f"in {of_base}", "duplicates")
        return stored

    def value_range(self, given: ValueRange | None) -> ValueRange | None:
        """Returns the base's value range, or else the given one. Refuses two that differ."""
        own = next((split.value_range for split in self.splits.values() if split.value_range), None)
        if own and given and given != own:
            raise UsageError(
                f'Dataset "{self.dataset.name}" has the value range {format_range(own)}. A '
                "dataset that extends it must use the same range. Leave out --value-range, or "
                "set data.value_range when you train."
            )
        # Release 0.1.0 stored no range, so its runs estimate one: from `train` if they can.
        older = sorted((n for n in self.splits if not self.splits[n].content), key="train".__ne__)
        estimates = (range_for(self._subset(name), DataConfig(), None) for name in older)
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
            content=old.key.content,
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

    def _subset(self, name: str) -> Subset:
        """Returns one of the base's splits."""
        return Subset.of(self.dataset, self.splits[name])


def _is_for_evaluation(split: str) -> bool:
    """True for `val`, `test`, and names such as `val2014` or `val-v2`."""
    return split.lower().startswith(("val", "test"))
