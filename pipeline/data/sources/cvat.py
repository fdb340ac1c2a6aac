"""Reads CVAT's own XML, which it calls "CVAT for images 1.1"."""

import math
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from pipeline.data.image_set import Boxes, ImageSet, Sample, Thing
from pipeline.data.sources.box_checks import require_plausible_boxes
from pipeline.data.sources.exports import MOST_UNKNOWN_FILES, ImageIndex, missing_images_error
from pipeline.data.sources.paths import path_key
from pipeline.data.sources.rows import class_name
from pipeline.data.sources.source import Source
from pipeline.data.sources.split_names import split_in_path
from pipeline.data.sources.voc import is_xml_name
from pipeline.errors import UsageError, shortened_list
from pipeline.io.serialization import checksum, fingerprint
from pipeline.io.storage import Location

_SHAPES = ("box", "polygon", "ellipse", "mask")
_ELLIPSE_POINTS = 64


def read_cvat_export(source: Source) -> list[ImageSet]:
    """Reads each file of that format in a folder, with a set for each of its subsets."""
    root, paths = source.place, sorted(source.paths())
    files = list(filter(is_xml_name, paths))
    if len(files) > MOST_UNKNOWN_FILES:  # such as VOC's, one for each image
        files = [path for path in files if posixpath.basename(path).startswith("annotations")]
    contents = {path: (root / path).read_bytes() for path in files}
    contents = {path: own for path, own in contents.items() if b"<annotations" in own[:1000]}
    if not contents:
        return []
    indexes, sets = [ImageIndex(root, paths), ImageIndex(root, paths, by_stem=True)], []
    for path, content in contents.items():
        subsets, own = defaultdict(list), checksum(content)
        for image in _image_elements(root / path, content):
            subsets[image.get("subset", "")].append(image)
        for subset, images in subsets.items():
            found = _read_subset(root, path, subset, images, indexes)
            sets.append(replace(found, identity=fingerprint([own, subset])))
    return sets


def _image_elements(file: Location, content: bytes) -> list[Element]:
    """Returns a file's `<image>` elements, or raises UsageError."""
    try:
        tree = ElementTree.fromstring(content.lstrip())
    except ElementTree.ParseError as error:
        raise UsageError(f"{file} is not valid XML: {error}. Export it again.") from error
    if tree.find("track") is not None:
        raise UsageError(f'{file} has tracks. Export the task as "CVAT for images" instead.')
    return tree.findall("image")


def _read_subset(
    root: Location, path: str, subset: str, images: list[Element], indexes: list[ImageIndex]
) -> ImageSet:
    """Reads the images of one subset of the file at `path`."""
    file, split = root / path, split_in_path(subset) or split_in_path(path)
    labels, samples, missing = dict[str, int](), dict[str, Sample](), []
    for image in images:
        name = image.get("name", "")
        # A project has a folder for each subset, and a video's frames are named without a suffix.
        keys = [path_key(posixpath.join(folder, name)) for folder in (subset, "")]
        found = next(filter(None, (i.find(k, path, split) for i in indexes for k in keys)), [])
        if not found:
            missing.append(name)
        elif len(found) > 1 or found[0] in samples:
            raise UsageError(
                f'{file}: "{name}" fits several images, or is listed twice: '
                f"{shortened_list(found)}. Give each image its own name."
            )
        else:
            try:
                samples[found[0]] = Sample(found[0], folder=root, boxes=_boxes_of(image, labels))
            except (KeyError, ValueError) as error:
                flaw = f"lacks the attribute {error}" if isinstance(error, KeyError) else error
                raise UsageError(f'{file}: an element of "{name}" is invalid: {flaw}.') from error
    if missing:
        raise missing_images_error(root, missing, len(images), f"{file} lists")
    others = Counter(shape.tag for image in images for shape in image if shape.tag not in _SHAPES)
    counts = ", ".join(f"{count:,} <{tag}>" for tag, count in others.items())
    notes = (f"{file}: these are no boxes or masks, and are not used: {counts}.",) if others else ()
    own = ImageSet(split, file, "", list(samples.values()), tuple(labels), notes=notes)
    require_plausible_boxes(own, "corners")
    return own


def _boxes_of(image: Element, labels: dict[str, int]) -> Boxes:
    """Returns an image's objects. Grouped polygons of one label are the parts of one object."""
    width, height = map(int, _numbers(image, "width", "height"))
    things: dict[object, Thing] = {}
    for shape in (shape for shape in image if shape.tag in _SHAPES):
        label = labels.setdefault(class_name(shape.attrib["label"]), len(labels))
        thing, group = _thing_of(shape, label, width, height), int(shape.get("group_id") or 0)
        key = (group, label) if group and shape.tag == "polygon" else shape
        if key in things:
            thing = Thing.of_polygons(label, [*(things[key].mask or ()), *(thing.mask or ())])
        things[key] = thing
    return Boxes(tuple(things.values()), (width, height), frame="upright")


def _thing_of(shape: Element, label: int, width: int, height: int) -> Thing:
    """Returns the object of one shape in an image of this size."""
    (degrees,) = _finite([shape.get("rotation") or "0"])
    if shape.tag == "box":
        left, top, right, bottom = _numbers(shape, "xtl", "ytl", "xbr", "ybr")
        return Thing(label, (left, top, right - left, bottom - top)).turned(degrees)
    if shape.tag == "polygon":
        points = _finite(shape.attrib["points"].replace(";", ",").split(","))
        if len(points) < 6 or len(points) % 2:
            raise ValueError("a polygon needs three points or more")
        return Thing.of_polygons(label, [np.array(points)])
    if shape.tag == "ellipse":
        x, y, across, down = _numbers(shape, "cx", "cy", "rx", "ry")
        angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
        outline = across * np.cos(angles) + 1j * down * np.sin(angles)
        outline = complex(x, y) + outline * np.exp(1j * math.radians(degrees))
        return Thing.of_polygons(label, [np.column_stack([outline.real, outline.imag]).ravel()])
    from pycocotools.mask import encode

    # The runs cover the mask's own box row by row, and start with the background.
    left, top, wide, high = map(int, _numbers(shape, "left", "top", "width", "height"))
    runs = list(map(int, shape.attrib["rle"].split(",")))
    if sum(runs) != wide * high or min(left, top) < 0:
        raise ValueError("a mask's runs do not fill its box")
    inside = np.repeat(np.arange(len(runs)) % 2, runs).reshape(high, wide)
    pixels = np.zeros((height, width), np.uint8, order="F")
    window = pixels[top : top + high, left : left + wide]
    window[:] = inside[: window.shape[0], : window.shape[1]]
    return Thing(label, (left, top, wide, high), dict(encode(pixels)), float(window.sum()))


def _numbers(element: Element, *names: str) -> list[float]:
    """Returns these attributes as numbers. Raises KeyError or ValueError."""
    return _finite(element.attrib[name] for name in names)


def _finite(texts: Iterable[str]) -> list[float]:
    """Returns the texts as numbers, or raises ValueError."""
    numbers = list(map(float, texts))
    if not math.isfinite(sum(numbers)):
        raise ValueError("a coordinate is not a number")
    return numbers
