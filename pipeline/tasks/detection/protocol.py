"""What differs between the detection tasks: their data, their R-CNN and their evaluator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.data.content import Hasher
from pipeline.io.storage import Location
from pipeline.tasks.detection import datasets, scoring
from pipeline.tasks.detection.datasets import Dataset

_EVERY_TASK = {"MODEL.BACKBONE.FREEZE_AT": 0, "MODEL.RESNETS.NORM": "SyncBN"}
_STAGES = ["res2", "res3", "res4", "res5"]
MASK_RCNN_FPN = {
    **_EVERY_TASK,
    "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
    "MODEL.RESNETS.OUT_FEATURES": _STAGES,
    "MODEL.FPN.IN_FEATURES": _STAGES,
    "MODEL.FPN.NORM": "SyncBN",
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
    "MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"],
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 2000,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 1000,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 1000,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 1000,
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4", "p5"],
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_BOX_HEAD.NUM_FC": 2,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 7,
    "MODEL.ROI_MASK_HEAD.NUM_CONV": 4,
}
FASTER_RCNN_C4 = {
    **_EVERY_TASK,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 6000,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 1000,
    "MODEL.ROI_HEADS.NAME": "NormedRes5ROIHeads",
}


@dataclass(frozen=True, kw_only=True)
class DetectionProtocol:
    """How one detection task reads its data, builds its detector and scores it."""

    reader: Callable[[Location, Hasher], Dataset]
    """Reads the dataset from its root folder."""
    evaluator: scoring.Evaluator
    settings: Mapping[str, Any]
    """The detectron2 settings that differ from its defaults."""
    masks: bool
    """True if masks are trained and scored as well as boxes."""
    supervised_settings: Mapping[str, Any] = field(default_factory=dict)
    """Further settings for when the backbone is the ImageNet baseline."""
    federated: bool = False
    """True if each image is annotated for only some of the classes, as in LVIS."""
    coco_images: bool = False
    """True if the evaluation images are COCO's, which pretraining may have seen."""

    @property
    def has_fpn(self) -> bool:
        """True if the detector has a feature pyramid, and so runs res5 on the whole image."""
        return "MODEL.FPN.IN_FEATURES" in self.settings

    def for_dataset(self, dataset: Dataset) -> "DetectionProtocol":
        """Returns the protocol with or without masks, where the dataset decides that."""
        if dataset.masks is None:
            return self
        heads = {"MODEL.ROI_HEADS.NAME": "PartlyMaskedROIHeads"} if dataset.masks else {}
        return replace(self, masks=dataset.masks, settings={**self.settings, **heads})


PROTOCOLS = {
    "coco": DetectionProtocol(
        reader=datasets.read_coco,
        evaluator=scoring.coco_precisions,
        settings=MASK_RCNN_FPN,
        masks=True,
        coco_images=True,
    ),
    "lvis": DetectionProtocol(
        reader=datasets.read_lvis,
        evaluator=scoring.lvis_precisions,
        settings={
            **MASK_RCNN_FPN,
            "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 1e-4,
            "TEST.DETECTIONS_PER_IMAGE": scoring.LVIS_MAX_DETECTIONS,
            "DATALOADER.REPEAT_THRESHOLD": 0.001,
        },
        masks=True,
        supervised_settings={"MODEL.RESNETS.NORM": "FrozenBN", "MODEL.FPN.NORM": ""},
        federated=True,
        coco_images=True,
    ),
    "voc-det": DetectionProtocol(
        reader=datasets.read_voc,
        evaluator=scoring.voc_precisions,
        settings=FASTER_RCNN_C4,
        masks=False,
    ),
    "detect": DetectionProtocol(
        reader=datasets.read_own,
        evaluator=scoring.own_precisions,
        settings=MASK_RCNN_FPN,
        masks=False,
    ),
}
"""By the task's name. A new detection task needs an entry here, and one in the task table."""
