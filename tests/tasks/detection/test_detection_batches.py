from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as run_lengths

from pipeline.data.image_set import Boxes, Sample, Thing
from pipeline.data.images.preprocessing import Preprocessing
from pipeline.errors import UsageError
from pipeline.io.storage import Location
from pipeline.tasks.detection.batches import TrainingBatches, resized_input
from pipeline.tasks.detection.rotation import read_annotated
from tests.tasks.detection.conftest import read_dataset

BOX = (10.0, 5.0, 20.0, 10.0)
OUTLINE = [10.0, 5.0, 30.0, 5.0, 30.0, 15.0, 10.0, 15.0]


def labelled(label, size=None):
    return Sample("unread.jpg", boxes=Boxes((Thing(label, BOX),), size))


def read_image(sample, **changes):
    changed = replace(sample, boxes=replace(sample.boxes, **changes))
    return read_annotated(changed, Preprocessing())[0]


def images_of(batches, steps):
    return [image for step in steps for image, _ in batches.draws(step)]


@pytest.fixture
def white_box(tmp_path):
    """A black 100×40 image with `BOX` in white, and an EXIF tag that asks for a quarter turn."""
    image, exif = Image.new("RGB", (100, 40)), Image.Exif()
    image.paste("white", (10, 5, 30, 15))
    exif[0x0112] = 6
    image.save(tmp_path / "a.png", exif=exif)
    return Sample("a.png", folder=Location.parse(tmp_path), boxes=Boxes(size=(100, 40)))


def test_an_epoch_has_each_image_once_and_the_next_another_order(configured):
    batches = TrainingBatches(
        [labelled(0)] * 24, 0, configured("coco", "train.batch_size=4"), Preprocessing()
    )
    first, second = images_of(batches, range(6)), images_of(batches, range(6, 12))
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second


def test_a_rare_class_is_drawn_as_often_as_its_repeat_factor_says(configured):
    # In 1 of 20 images, so a threshold of 0.3125 gives sqrt(6.25) = 2.5.
    samples = [labelled(1), *[labelled(0)] * 18, labelled(2)]
    batches = TrainingBatches(
        samples, 0.3125, configured("lvis", "train.batch_size=23"), Preprocessing()
    )
    epochs = [Counter(images_of(batches, [step])) for step in range(200)]
    assert {epoch[0] for epoch in epochs} == {2, 3}
    assert np.mean([epoch[0] for epoch in epochs]) == pytest.approx(2.5, abs=0.12)
    assert {epoch[image] for epoch in epochs for image in range(1, 19)} == {1}


def test_a_batch_keeps_images_of_one_orientation_together(configured):
    samples = [labelled(0, (40, 30)), labelled(0, (30, 40))] * 4
    batches = TrainingBatches(samples, 0, configured("coco", "train.batch_size=8"), Preprocessing())
    assert [image % 2 for image in images_of(batches, [0])] == [0] * 4 + [1] * 4


def test_a_batch_depends_on_the_seed_and_the_step_alone(configured, scenes):
    samples = read_dataset("lvis", scenes("coco", 8)).train.samples()

    def build(*settings):
        sizes = "train.batch_size=4", "detection.short_sides=[48, 64, 80]"
        return TrainingBatches(samples, 0.5, configured("lvis", *sizes, *settings), Preprocessing())

    def content(*batches):
        inputs = [each for batch in batches for each in batch["inputs"]]
        return [(i["image"].tolist(), i["instances"].gt_boxes.tensor.tolist()) for i in inputs]

    from_the_start, resumed = build(), build()
    whole = [from_the_start(step, range(4)) for step in range(6)]
    assert content(resumed(5, range(1)), resumed(5, range(1, 4))) == content(whole[5])
    assert content(build("train.seed=1")(5, range(4))) != content(whole[5])
    assert {i["image"].shape[1] for batch in whole for i in batch["inputs"]} == {48, 64, 80}


@pytest.mark.parametrize("as_runs", [False, True])
@pytest.mark.parametrize(("flip", "box"), [(0, [20, 10, 60, 30]), (1, [140, 10, 180, 30])])
def test_boxes_and_masks_move_with_the_pixels(configured, white_box, flip, box, as_runs):
    mask = run_lengths.frPyObjects([OUTLINE], 40, 100)[0] if as_runs else [np.array(OUTLINE)]
    config = configured("coco", "detection.short_sides=[80]", "detection.max_long_side=200")
    config = replace(config, data=replace(config.data, flip=flip))
    sample = white_box.with_things([Thing(3, BOX, mask)])
    batches = TrainingBatches([sample], 0, config, Preprocessing())
    for step in range(2):  # the sample must come through unchanged
        (made,) = batches(step, range(1))["inputs"]
        targets = made["instances"]
        rows, columns = torch.where(made["image"][0] > 127)
        assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == box
        assert targets.gt_boxes.tensor.tolist() == [box]
        assert targets.gt_masks.get_bounding_boxes().tensor.tolist() == [box]
        assert targets.gt_classes.tolist() == [3]


def test_the_long_side_is_capped_and_detections_return_to_the_original_size(white_box):
    made = resized_input(read_image(white_box), 80, 150)
    assert (made["image"].shape, made["height"], made["width"]) == ((3, 60, 150), 40, 100)


def test_exif_rotation_is_applied_only_where_the_annotated_size_asks_for_it(white_box):
    assert read_image(white_box).getbbox() == (10, 5, 30, 15)
    assert read_image(white_box, size=None).getbbox() == (10, 5, 30, 15)
    assert read_image(white_box, size=(40, 100)).getbbox() == (25, 10, 35, 30)
    with pytest.raises(UsageError, match=r"a\.png.*100×40.*50×20"):
        read_image(white_box, size=(50, 20))


def test_an_image_that_cannot_be_read_is_named(white_box):
    white_box.file.write_bytes(white_box.file.read_bytes()[:60])
    with pytest.raises(UsageError, match=r"a\.png"):
        read_image(white_box)
    white_box.file.delete()
    with pytest.raises(UsageError, match=r"a\.png"):
        read_image(white_box)
