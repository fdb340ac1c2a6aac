"""Image statistics for `virtex inspect`, and its samples as the model will see them."""

import base64
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from PIL import Image

from pipeline.config import Config, DataConfig
from pipeline.data.images.augment import View, network_input, stack_views
from pipeline.data.images.decoding import BadImageError, decode, is_deep, undeclared_span
from pipeline.data.images.training_views import draw_caption, training_views
from pipeline.data.images.value_range import SAMPLED_IMAGES, choose_range, parse_value_range
from pipeline.data.order import SampleRef
from pipeline.data.seeds import generator
from pipeline.data.shards.excerpt import Excerpt, Limits
from pipeline.data.shards.mixture import Corpus, Mixture
from pipeline.data.shards.reader import Reader
from pipeline.data.shards.subset import Subset
from pipeline.data.shards.training_reader import TrainingReader
from pipeline.data.tokenizer import Tokenizer
from pipeline.inspection.captions import describe_tokens, distribution
from pipeline.pretrain.inputs import scale_corpus

MOST_DECODED_PIXELS = 500_000_000
COMMONEST_SIZES = 6
LARGEST_PICTURE = 384
"""A larger view is shrunk to this side, to keep the page small."""
THUMBNAIL = 128


class _ExcerptOrder(TrainingReader):
    """Serves row n of an excerpt at slot n, numbered as it is in the whole training set.

    The number seeds the augmentation, which is therefore that of a run's first epoch.
    """

    def __init__(self, excerpt: Excerpt, reader: Reader, offset: int, config: Config) -> None:
        super().__init__(excerpt.subset, config)
        self.readers, self._positions, self._offset = [reader], excerpt.positions, offset
        sizes = enumerate(excerpt.subset.sizes)
        self._places = [(part, row) for part, size in sizes for row in range(size)]

    def picks(self, step: int, slots: range) -> Iterator[tuple[int, SampleRef]]:
        """Yields the reference of the row at each slot."""
        for slot in slots:
            yield 0, SampleRef(*self._places[slot], 0, self._offset + self._positions[slot])


def with_value_ranges(corpus: Corpus, data: DataConfig, limits: Limits) -> Corpus:
    """Returns the corpus with the value ranges that a run would use, and downloads no shard."""
    given = parse_value_range(data.value_range, "data.value_range")

    def with_range(subset: Subset) -> Subset:
        if given or subset.surveyed:
            return replace(subset, scaling=given or subset.scaling, surveyed=True)
        # Release 0.1.0 stored no range. A run estimates one from the same first images.
        first = Excerpt.of(subset.slice(0, min(len(subset), SAMPLED_IMAGES)), limits)
        reader, rows = first.read_images(range(len(first.rows)))
        spans = list(filter(None, (undeclared_span(reader.file(row)) for row in rows)))
        estimate = choose_range(None, spans, f'dataset "{subset.folder.name}"')
        return replace(subset, scaling=estimate, surveyed=True)

    mixture = Mixture.of(corpus.train)
    train = replace(mixture, subsets=tuple(map(with_range, mixture.subsets)))
    val = corpus.val if train.subsets[0].scaling and not given else with_range(corpus.val)
    return scale_corpus(Corpus(train, val), data, legacy=False)[0]


def describe_images(
    excerpt: Excerpt, offset: int, shown: int, tokenizer: Tokenizer, config: Config
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the statistics of random images of an excerpt, and `shown` of them as samples.

    A sample has the augmentation and the caption that the run draws for it in its first epoch.
    `offset` is the number of training images in the datasets before this one.
    """
    data, scaling = config.data, excerpt.subset.scaling
    order = generator("inspect", config.train.seed).permutation(len(excerpt.rows)).tolist()
    reader, rows = excerpt.read_images(order)
    in_first_epoch = _ExcerptOrder(excerpt, reader, offset, config)
    sizes: Counter[tuple[int, int]] = Counter()
    samples: list[dict[str, Any]] = []
    undecodable, deep, pixels = [], 0, 0
    for row in rows:
        if pixels > MOST_DECODED_PIXELS:
            break
        try:
            image = decode(content := reader.file(row), scaling)
        except BadImageError as error:
            undecodable.append({"source": excerpt.rows[row]["source"], "reason": str(error)})
            continue
        sizes[image.size] += 1
        deep, pixels = deep + is_deep(content), pixels + image.width * image.height
        if len(samples) < shown:
            ((sample, random),) = training_views(
                in_first_epoch, 0, range(row, row + 1), data, config.train.seed
            )
            view = sample.image
            caption = draw_caption(sample.captions, view, data, random)
            samples.append(
                {
                    "source": sample.source,
                    "width": image.width,
                    "height": image.height,
                    "flipped": view.flipped,
                    "jittered": view.jitter is not None,
                    "caption": caption,
                    **describe_tokens(caption, tokenizer, data.max_tokens),
                    "picture": _data_url(_as_seen(view), LARGEST_PICTURE, "PNG"),
                    "original": _data_url(image, THUMBNAIL, "JPEG"),
                }
            )
    short_sides = Counter(min(size) for size in sizes.elements())
    small = sum(count for side, count in short_sides.items() if side < data.image_size)
    read = sizes.total() + len(undecodable)
    return {
        "exact": read == excerpt.total,
        "images": read,
        "short_side": distribution(short_sides) if sizes else None,
        "sizes": [
            {"width": width, "height": height, "images": count}
            for (width, height), count in sizes.most_common(COMMONEST_SIZES)
        ],
        "enlarged_share": small / read,
        "deep_share": deep / read,
        "value_range": list(scaling) if isinstance(scaling, tuple) else None,
        "undecodable": undecodable,
    }, samples


def _as_seen(view: View) -> Image.Image:
    """Returns a view with its colour jitter, as the device applies it, and without normalising."""
    (image,) = network_input(stack_views([view], jitter=True), (0, 0, 0), (1, 1, 1))
    return Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy())


def _data_url(image: Image.Image, most_pixels: int, kind: str) -> str:
    """Returns an image as a `data:` URL, shrunk if a side is longer than `most_pixels`."""
    image, content = image.copy(), io.BytesIO()
    image.thumbnail((most_pixels, most_pixels))
    image.info.clear()  # a file's comments and profiles stay out of the page
    image.save(content, kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(content.getvalue()).decode()}"
