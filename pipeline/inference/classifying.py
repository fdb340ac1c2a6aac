"""The former place of `ClassifierPredictor`."""

from pipeline.inference.predictor import ClassifierPredictor

__all__ = ["ClassifierPredictor"]
