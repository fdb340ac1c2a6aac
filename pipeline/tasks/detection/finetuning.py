"""Fine-tunes a detector with the shared training loop, and evaluates it."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from fvcore.nn.precise_bn import get_bn_modules, update_bn_stats

from pipeline.config import Config
from pipeline.data.images.value_range import Scaling
from pipeline.data.order import micro_batches
from pipeline.data.seeds import seed_for
from pipeline.model.backbone import Backbone
from pipeline.runs.folder import RunFolder
from pipeline.tasks.detection.batches import TrainingBatches
from pipeline.tasks.detection.dataset import Dataset, Split
from pipeline.tasks.detection.detector import Detector
from pipeline.tasks.detection.prediction import predict
from pipeline.tasks.detection.protocol import protocol_of
from pipeline.tasks.detection.scoring import Scores, score
from pipeline.tasks.detection.settings import detector_settings
from pipeline.tasks.detection.stored import DetectorSpec, save_detector
from pipeline.train.loader import load_batches
from pipeline.train.loop import train
from pipeline.train.task import Evaluation, Metrics, Outcome, Task
from pipeline.train.world import World

log = logging.getLogger(__name__)


class Finetuning:
    """One rank's detector, batches and evaluation during a detection run."""

    def __init__(
        self,
        task: str,
        dataset: Dataset,
        supervised: bool,
        backbone: Backbone,
        config: Config,
        run: RunFolder,
        world: World,
        scaling: Scaling = None,
    ) -> None:
        if config.train.compiles and world.is_rank_zero:
            key = "train.cuda_graphs" if config.train.cuda_graphs is True else "train.compile"
            log.warning("%s has no effect on %s, whose shapes change each step.", key, task)
        self.config = replace(config, train=replace(config.train, compile=False, cuda_graphs=False))
        self.protocol = protocol_of(task).for_dataset(dataset)
        self.backbone, self.run, self.world, self.scaling = backbone, run, world, scaling
        cfg = detector_settings(
            self.protocol,
            backbone.spec,
            len(dataset.classes),
            config.detection.options,
            supervised=supervised,
            gpu=world.device.type == "cuda",
        )
        torch.manual_seed(seed_for("detector", config.train.seed))
        self.spec = DetectorSpec.of(cfg, backbone.spec, dataset, config)
        self.detector = Detector(cfg, backbone.spec, config.model.freeze)
        self.detector.start_from(backbone)
        self.steps = config.train.total_steps(len(dataset.train.records))
        self.batches = TrainingBatches(
            dataset.train.records,
            cfg.DATALOADER.REPEAT_THRESHOLD,
            config,
            scaling,
            fill_masks=bool(dataset.masks),
        )
        # The batches keep a packed copy of the training records; these would take gigabytes.
        self.dataset = replace(dataset, train=Split((), dataset.train.listed_in))
        self.latest: Scores | None = None

    def complete(self, check_images: Callable[[], None]) -> Outcome:
        """Trains to the last step, stores the model, updates the backbone, and returns the scores.

        `check_images` runs before each regular checkpoint, which must not hold steps on other data.
        """

        def check(step: int) -> Metrics:
            check_images()
            return {}

        settings = self.config.train
        evaluations = [
            Evaluation(self._evaluate, settings.eval_every),
            Evaluation(check, settings.checkpoint_every),
        ]
        undecayed = self.detector.norm_weights()
        task = Task(self.detector, self.batches, self.steps, evaluations, undecayed)
        progress = train(task, self.config, self.run, self.world)
        # A start that finds the last checkpoint has evaluated nothing yet.
        scores = self.latest or self._score(progress.step)
        self.detector.copy_into(self.backbone)
        if self.world.is_rank_zero:
            save_detector(self.detector, self.spec, self.run.model)
        details = {
            "per_class": scores.by_class,
            "per_class_AP": {name: ap for name, ap in scores.per_class.items() if ap is not None},
            "classes": len(self.dataset.classes),
            "left_out_of_training": dict(self.dataset.left_out),
            "seconds": progress.seconds,
            **self.dataset.about,
        }
        return Outcome(progress.step, scores.metrics | {"loss": progress.metrics["loss"]}, details)

    def _evaluate(self, step: int) -> Metrics:
        """Recomputes the BatchNorm statistics, and returns the validation metrics."""
        self._recompute_batch_norm()
        self.latest = self._score(step)
        return {name: value for name, value in self.latest.metrics.items() if value is not None}

    def _recompute_batch_norm(self) -> None:
        """Re-estimates the BatchNorm statistics on training batches (precise BN).

        Training never reads these statistics, so evaluating more often changes no weight.
        """
        settings, world = self.config.train, self.world
        passes = micro_batches(
            settings.batch_size, settings.device_batch_size, world.size, world.rank
        )
        steps = range(self.config.detection.precise_bn_batches)
        keys = [(step, slots) for step in steps for slots in passes]
        if keys and get_bn_modules(self.detector.train()):
            workers = self.config.data.loader_workers
            batches = load_batches(lambda key: self.batches(*key), keys, world, workers)
            torch.manual_seed(seed_for("precise norm", settings.seed, world.rank))
            update_bn_stats(self.detector, batches, len(keys))
            world.broadcast_buffers(self.detector)
        self.detector.eval()

    def _score(self, step: int) -> Scores:
        """Scores the validation images, saves pictures, and returns the scores on every rank."""
        dataset, records, world = self.dataset, self.dataset.val.records, self.world
        detections, pictures, records = predict(
            self.protocol, self.detector, records, dataset.classes, self.config, world, self.scaling
        )
        scores = None
        if world.is_rank_zero:
            for number, picture in enumerate(pictures, 1):
                (self.run.pictures / f"step-{step:09d}-detections-{number}.jpg").write_bytes(
                    picture
                )
            scores = score(self.protocol, records, detections, dataset.classes, dataset.frequencies)
        scores = world.broadcast(scores)
        assert scores
        return scores
