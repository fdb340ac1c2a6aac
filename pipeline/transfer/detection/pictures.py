"""A picture of what the detector found in an image."""

import colorsys
import io
from collections.abc import Sequence

from detectron2.structures import Instances
from PIL import Image, ImageDraw

CONFIDENT = 0.5
FEWEST, MOST = 3, 20
"""Detections drawn. An unsure detector still shows its best guesses."""
MIN_LONG_SIDE = 480


def draw(image: Image.Image, found: Instances, classes: Sequence[str]) -> bytes:
    """A JPEG. `found` is on the CPU, best first, in the image's coordinates."""
    shown = min(max(int((found.scores >= CONFIDENT).sum()), FEWEST), MOST, len(found))
    scale = max(1.0, MIN_LONG_SIDE / max(image.size))  # so that the labels can be read
    picture = image.resize((round(image.width * scale), round(image.height * scale)))
    pen = ImageDraw.Draw(picture)
    for index in reversed(range(shown)):
        label = int(found.pred_classes[index])
        colour = tuple(round(255 * c) for c in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.7, 1))
        if found.has("pred_masks"):
            tint = Image.fromarray((found.pred_masks[index].bool().byte() * 100).numpy())
            picture.paste(colour, mask=tint.resize(picture.size))
        box = (found.pred_boxes.tensor[index] * scale).tolist()
        pen.rectangle(box, outline=colour, width=2)
        text, corner = f"{classes[label]} {found.scores[index]:.0%}", (box[0] + 2, box[1])
        pen.rectangle(pen.textbbox(corner, text, font_size=14), fill=colour)
        pen.text(corner, text, fill="black", font_size=14)
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return file.getvalue()
