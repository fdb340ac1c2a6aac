"""Finds and reads the annotation files that labelling tools export: COCO JSON or VOC XML.

The layouts differ in where the images lie and in how a split is named, so nothing is expected at a
fixed place. The root is listed once, and each image is looked up in that list.
"""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from pipeline.data.image_set import Boxes, Frame, ImageSet, Sample, Thing
from pipeline.data.sources import voc
from pipeline.data.sources.box_checks import require_plausible_boxes
from pipeline.data.sources.coco import BadEntryError, read_json
from pipeline.data.sources.coco_boxes import objects_set, parse_size
from pipeline.data.sources.files import image_files, text_lines
from pipeline.data.sources.paths import is_image_name, normalise_path, path_key
from pipeline.data.sources.rows import class_name
from pipeline.data.sources.source import Source
from pipeline.data.sources.split_names import SPLIT_WORDS, split_in_path
from pipeline.errors import UsageError, shortened_list
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location

MOST_UNKNOWN_FILES = 50

_EXPORTED_JSON = re.compile(r"instances_.*\.json|.*\.coco\.json|result\.json", re.IGNORECASE)
_SECTIONS = {"images", "annotations", "categories"}
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "data", "default")
_MASK_FOLDER = re.compile(r"(^|/)(segmentation\w*|masks?)/", re.IGNORECASE)


class ImageIndex:
    """Finds an image below the root by the end of its path."""

    def __init__(self, root: Location, paths: Iterable[str], *, by_stem: bool = False) -> None:
        self.paths = list(image_files(root, paths))
        self.ending: dict[str, list[tuple[str, str]]] = defaultdict(list)
        """For each end of a path: the folders before it, and the whole path."""
        folders = set()
        for path in self.paths:
            key = path_key(path)
            parts = (posixpath.splitext(key)[0] if by_stem and is_image_name(key) else key).split(
                "/"
            )
            for cut in range(len(parts)):
                self.ending["/".join(parts[cut:])].append(("/".join(parts[:cut]), path))
            folders.add(posixpath.dirname(path))
        self.splits = set(map(split_in_path, folders))

    def find(self, name: str, listed_in: str, split: str) -> list[str]:
        """Returns the paths that best fit a name in the annotation file `listed_in`.

        Label Studio writes the path on its server, so the start of a name may be dropped. The rest
        must then lie in a usual place, or a missing `b/1.jpg` would be taken for `a/1.jpg`.
        """
        parts, beside = name.split("/"), normalise_path(listed_in).split("/")[:-1]
        for cut in range(len(parts)):
            ranked = defaultdict(list)
            for above, path in self.ending.get("/".join(parts[cut:]), ()):
                folders = above.split("/") if above else []
                shared = len(posixpath.commonprefix([folders, beside]))
                unusual = sum(
                    each.lower() not in _IMAGE_FOLDERS and not split_in_path(each)
                    for each in folders[shared:]
                )
                own = split_in_path(above)
                foreign = split and own and own != split and split in self.splits
                if not foreign and not (cut and unusual):
                    ranked[own != split, -shared, unusual, len(folders)].append(path)
            if ranked:
                return ranked[min(ranked)]
        return []


def read_coco_export(source: Source) -> list[ImageSet]:
    """Reads the files that are named as the tools name them, or else any that hold COCO boxes."""
    root, paths = source.place, sorted(source.paths())
    files = [path for path in paths if path.lower().endswith(".json")]
    exported = [path for path in files if _EXPORTED_JSON.fullmatch(posixpath.basename(path))]
    if not exported and len(files) > MOST_UNKNOWN_FILES:
        texts = sum(path.endswith(".txt") for path in paths)
        if any(map(voc.is_xml_name, paths)) or texts > MOST_UNKNOWN_FILES:  # VOC, CVAT or YOLO
            return []
        raise UsageError(
            f"{root} holds {len(files):,} JSON files, and COCO has one for each split. Export the "
            "labels as COCO JSON or, if one of these is that, name it instances_train.json."
        )
    index, sets = ImageIndex(root, paths if files else ()), []
    for path in exported or files:
        content = read_json(root / path)
        sections = _SECTIONS.intersection(content) if isinstance(content, dict) else ()
        if sections == _SECTIONS or (exported and sections):
            sets.append(_coco_set(root, path, content, index))
    return sets


def _coco_set(root: Location, path: str, content: Any, index: ImageIndex) -> ImageSet:
    """Reads one COCO file."""
    file, split = root / path, split_in_path(path)
    if split == "test" and not (content.get("annotations") and content.get("images")):
        return ImageSet(split, file, "")
    info = content.get("info")
    # Label Studio scales the percentages of the upright image by the size that the file stores.
    by_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    frame: Frame = "stretched" if by_label_studio else "upright"
    missing: list[str] = []
    named_as: dict[str, str] = {}

    def read_image(image: Mapping[str, Any]) -> Sample:
        name = str(image["file_name"])
        spellings = dict.fromkeys([name, unquote(name.rpartition("?d=")[2].partition("?")[0])])
        found = next(filter(None, (index.find(path_key(n), path, split) for n in spellings)), [])
        if len(found) > 1:
            raise BadEntryError(f"could be {shortened_list(found)}; its file_name must say")
        if not found:
            missing.append(name)
        elif path_key(other := named_as.setdefault(found[0], name)) != path_key(name):
            raise BadEntryError(f'is "{name}", and {found[0]} is all that fits it and "{other}"')
        size = parse_size(image) if image.get("width") and image.get("height") else None
        return Sample(found[0] if found else name, folder=root, boxes=Boxes(size=size, frame=frame))

    own = objects_set(split, file, content, ("file_name",), read_image, _as_cvat_means)
    if missing:
        raise missing_images_error(root, missing, len(own.samples()), f"{file} lists")
    painted = sum(map(_is_painted_mask, content["annotations"]))
    note = f"{file}: CVAT marks painted masks as crowds, so {painted:,} are read as single objects."
    names = zip(own.classes, own.class_ids, strict=True)
    return replace(
        own,
        identity=fingerprint([own.identity]),
        classes=tuple(class_name(name) or key for name, key in names),
        notes=(note,) if painted else (),
    )


def _as_cvat_means(annotation: Mapping[str, Any], thing: Thing) -> Thing:
    """Returns the object of an annotation with CVAT's additions applied."""
    attributes = annotation.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    if _is_painted_mask(annotation):
        return replace(thing, crowd=False)
    if thing.mask is None and isinstance(degrees, int | float) and 0 < abs(degrees) < math.inf:
        return thing.turned(degrees)
    return thing


def _is_painted_mask(annotation: Mapping[str, Any]) -> bool:
    """True for a mask from CVAT's brush, which it exports as a crowd region."""
    attributes = annotation.get("attributes")
    from_cvat = isinstance(attributes, dict) and "occluded" in attributes
    return bool(
        from_cvat and annotation.get("iscrowd") and isinstance(annotation.get("segmentation"), dict)
    )


def read_voc_export(source: Source) -> list[ImageSet]:
    """Reads the XML files, by the lists in `ImageSets/Main` or else by the folders they lie in."""
    root, paths = source.place, sorted(source.paths())
    by_folder: dict[str, dict[str, str]] = defaultdict(dict)
    for path in filter(voc.is_xml_name, paths):
        found = re.fullmatch(r"((?:.*/)?annotations)/(.*)\.xml", path, re.IGNORECASE)
        folder, key = found.groups() if found else posixpath.split(path[: -len(".xml")])
        by_folder[folder][normalise_path(key)] = path
    if not by_folder:
        return []
    index = ImageIndex(
        root, (path for path in paths if not _MASK_FOLDER.search(path)), by_stem=True
    )
    lists = defaultdict(list)
    for path in paths:
        found = re.fullmatch(r"(?:(.*)/)?imagesets/(?:main/)?(\w+)\.txt", path, re.IGNORECASE)
        if found and found[2].lower() in (*SPLIT_WORDS, "trainval"):
            lists[found[1] or ""].append(path)

    sets = []
    for folder, files in by_folder.items():
        unlisted = dict(files)
        for path in lists.get(posixpath.dirname(folder), ()):
            listed = _listed_annotations(root, path, files, folder)
            unlisted = {key: each for key, each in unlisted.items() if key not in listed}
            sets.append(_voc_set(root, path, split_in_path(path), listed, index))
        by_split: dict[str, dict[str, str]] = defaultdict(dict)
        for key, path in unlisted.items():
            by_split[split_in_path(posixpath.dirname(path))][key] = path
        for split, own in by_split.items():
            sets.append(_voc_set(root, folder, split, own, index))
    return sets


def _listed_annotations(
    root: Location, image_set: str, files: Mapping[str, str], folder: str
) -> dict[str, str]:
    """Returns the XML files of the images that a list names, by key."""
    lines = (line.strip().strip('"') for line in text_lines(root / image_set))
    keys = [
        posixpath.splitext(key)[0] if key not in files and is_image_name(key) else key
        for key in map(normalise_path, filter(None, lines))
    ]
    if missing := [f"{key}.xml" for key in keys if key not in files]:
        raise UsageError(
            f"{root / folder} lacks {shortened_list(missing, 3)}, which {root / image_set} lists. "
            "Unpack the archive again, or fix that list."
        )
    return {key: files[key] for key in sorted(keys)}


def _voc_set(
    root: Location, name: str, split: str, files: Mapping[str, str], index: ImageIndex
) -> ImageSet:
    """Reads these XML files, which are given by key."""
    pictures = {
        key: index.find(key, path, split_in_path(posixpath.dirname(path)))
        for key, path in files.items()
    }
    if missing := [files[key] for key, found in pictures.items() if not found]:
        raise missing_images_error(root, missing, len(files), "these VOC annotations describe")
    annotations = ((root / path, pictures[key]) for key, path in files.items())
    own, _ = voc.read_annotations(
        split, root / name if name else root, root, annotations, "upright"
    )
    require_plausible_boxes(own, "corners")
    return own


def missing_images_error(root: Location, names: list[str], total: int, which: str) -> UsageError:
    """Returns the error for annotations whose images are not below the root."""
    return UsageError(
        f"{root} lacks {len(names):,} of the {total:,} images that {which}: "
        f"{shortened_list(names, 3)}. Export the dataset with its images, or put them into "
        f"{root / 'images'}."
    )
