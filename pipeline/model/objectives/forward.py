"""Forward captioning: predict each next token."""

from pipeline.model.objectives.bicaptioning import Bicaptioning


class ForwardCaptioning(Bicaptioning):
    directions = ("forwards",)
