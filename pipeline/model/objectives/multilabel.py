"""Multi-label classification: predict the image's set of object categories."""

from collections.abc import Collection

from pipeline.model.objectives.base import Example
from pipeline.model.objectives.token_classification import TokenClassification


class MultiLabelClassification(TokenClassification):
    needs_categories = True

    def classes(self) -> int:
        return self.vocabulary.categories

    def labels_of(self, example: Example) -> Collection[int]:
        return example.categories
