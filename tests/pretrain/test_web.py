"""The `web` recipe with all of its settings on, through the commands."""

import json
import shutil
from dataclasses import replace

import huggingface_hub
import pytest
import timm
import torch

import pipeline
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.tokenizer import Tokenizer
from pipeline.io.storage import Location
from pipeline.model.formats.native import load_model
from pipeline.model.objectives import OBJECTIVES
from pipeline.model.objectives.base import Vocabulary
from pipeline.pretrain.task import Pretraining, parallel_slots
from pipeline.recipes.files import read_recipe
from pipeline.recipes.resolve import resolve
from pipeline.runs.run import Run
from pipeline.train.corpus import open_corpus
from pipeline.train.loop import train
from pipeline.train.optimizer import Optimizer
from tests.support.command import Virtex, names_all
from tests.support.hugging_face_tokenizers import trained
from tests.support.ranks import as_a_rank, run_two_ranks
from tests.support.runs import assert_same, folder, last_checkpoint
from tests.support.sources import picture, write_files
from tests.support.steps import VIT

pytestmark = pytest.mark.usefixtures("untracked")

TINY = (
    *("pretrain", "--recipe", "web", "--json", "data.generated_scenes=24", "caption.previews=0"),
    *(f"model.backbone_args.{key}={value}" for key, value in VIT["backbone_args"].items()),
    *("model.width=64", "model.depth=2", "model.dropout=0.1", "data.image_size=64"),
    *("train.total_images=48", "train.batch_size=8", "train.device_batch_size=2"),
    *("train.loss_chunk=50", "train.log_every=1", "train.checkpoint_every=2"),
    "data.early_share=0.5",
)


@pytest.fixture(scope="module")
def tokenizer_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    trained("byte-level BPE").save(str(file))
    return file


@pytest.fixture(scope="module")
def web(tmp_path_factory, tokenizer_file):
    """The command, on a storage with the finished run "web". Its tokenizer's source is gone."""
    virtex = Virtex(tmp_path_factory.mktemp("web"))
    source = shutil.copytree(tokenizer_file.parent, virtex.storage / "source")
    assert virtex(*TINY, f"data.tokenizer={source}", "--name", "web", "--local").json["step"] == 6
    shutil.rmtree(source)
    return virtex


def test_the_recipe_is_a_vit_b_16_under_six_pre_norm_layers():
    config = resolve(read_recipe("web"), {})
    with torch.device("meta"):
        vocabulary = Vocabulary(config.data.vocab_size, config.data.max_tokens)
        model = OBJECTIVES[config.model.objective](config.model, vocabulary)
    vit, (decoder,) = model.backbone.timm_model, model.head.decoders.values()
    assert (len(vit.blocks), vit.embed_dim, vit.blocks[0].attn.num_heads) == (12, 768, 12)
    assert vit.patch_embed.patch_size == (16, 16) and vocabulary.size == 32_000
    assert [(layer.pre_norm, layer.expand.in_features) for layer in decoder.layers] == [
        (True, 768)
    ] * 6
    assert [config.data.size_at(share) for share in (0, 0.89, 0.9)] == [112, 112, 224]
    assert config.train.total_steps(1) * config.train.batch_size == pytest.approx(3e9, rel=1e-5)


def test_adamw_gets_the_second_beta_and_decays_only_matrices():
    config = resolve(read_recipe("web"), {})
    model = OBJECTIVES["forward"](replace(config.model, **VIT), Vocabulary(20, 8))
    optimizer = Optimizer(model, (), config.optim, steps=9, batch_size=8, scale_loss=False)
    groups = {id(w): group for group in optimizer.inner.param_groups for w in group["params"]}
    decay = {name: groups[id(w)]["weight_decay"] for name, w in model.backbone.named_parameters()}
    assert {group["betas"] for group in groups.values()} == {(0.9, 0.95)}
    assert decay["blocks.0.attn.qkv.weight"] == decay["patch_embed.proj.weight"] == 0.2
    assert decay["pos_embed"] == decay["norm.weight"] == decay["blocks.0.attn.qkv.bias"] == 0


def test_every_batch_has_the_parallel_share_and_every_slot_its_turn():
    picks = torch.tensor([parallel_slots(0.75, 0, step, range(16)) for step in range(400)])
    assert (picks.view(-1, 4).sum(1) == 3).all()
    assert (picks.float().mean(0) - 0.75).abs().max() < 0.07
    assert parallel_slots(0.75, 0, 7, range(5, 9)) == picks[7, 5:9].tolist()
    assert not any(parallel_slots(0, 0, 0, range(99))) and all(parallel_slots(1, 0, 0, range(99)))


def test_a_run_resumes_exactly_from_a_tokenizer_that_has_moved(web, tokenizer_file, monkeypatch):
    build, seen = Pretraining.batch, []

    def stopping(self, step, slots, **shapes):
        if step == 5:
            raise KeyboardInterrupt
        seen.append(build(self, step, slots, **shapes))
        return seen[-1]

    command = *TINY, f"data.tokenizer={tokenizer_file}", "--name", "stopped", "--local"
    with monkeypatch.context() as patch:
        patch.setattr(Pretraining, "batch", stopping)
        assert web(*command).status == 1
    assert [batch["pixels"].shape[1] for batch in seen[::4]] == [32, 32, 32, 64, 64]
    assert sum(int(batch["parallel"].sum()) for batch in seen) == 30
    assert 0 < last_checkpoint(folder(web, "stopped")) < 6
    assert web(*command).json["step"] == 6
    assert_same(folder(web, "stopped"), folder(web, "web"))
    assert folder(web, "stopped").record().identity == folder(web, "web").record().identity


def test_the_loss_does_not_depend_on_accumulation_or_on_the_memory_settings(web):
    def losses(name, *settings):
        quick = "model.dropout=0", "train.precision=fp32", "train.total_images=24"
        assert web(*TINY, *quick, *settings, "--name", name, "--local").json
        rows = folder(web, name).rows()
        return [row[key] for row in rows for key in ("loss_contrast", "loss_forwards", "grad_norm")]

    plain = "train.device_batch_size=8", "train.loss_chunk=null"
    whole = losses("whole", *plain, "train.activation_checkpointing=false")
    assert losses("split") == pytest.approx(whole, rel=1e-3)


def test_the_run_captions_with_attention_maps_and_exports(web, tmp_path):
    photos = write_files(tmp_path / "photos", {"a.jpg": picture(0)})
    finished = web("caption", "web", photos, "--attention", tmp_path / "maps", "--json")
    assert finished.json["captions"] and list((tmp_path / "maps").rglob("*.png"))
    assert web("export", "web", tmp_path / "timm", "--format", "timm", "--json").json
    exported, images = (
        timm.create_model(f"local-dir:{tmp_path}/timm", True),
        torch.rand(2, 3, 64, 64),
    )
    ours = pipeline.load_backbone("web", web.storage).eval()
    torch.testing.assert_close(exported.eval()(images), ours.pooled(images))


def test_init_run_takes_the_tokenizer_and_the_pre_norm_head(web, tokenizer_file, tmp_path):
    command = "pretrain", "--recipe", "smoke", "--local", "--json", "train.steps=1", "init.run=web"
    command += "data.generated_scenes=24", "caption.previews=0"
    assert web(*command, "--name", "more").json
    run = folder(web, "more")
    assert json.loads(run.tokenizer.read_bytes()) == json.loads(tokenizer_file.read_bytes())
    assert run.tokenizer.name == "tokenizer.json" and load_model(run.model)[1].pre_norm
    trained("WordPiece").save(str(other := tmp_path / "tokenizer.json"))
    assert names_all(web(*command, f"data.tokenizer={other}").refusal, "data.tokenizer", "init.run")
    refusal = web(*TINY, f"data.tokenizer={other}", "--name", "web", "--local").refusal
    assert 'its input "tokenizer" has changed' in refusal


def test_a_name_is_downloaded_once_and_cut_captions_are_reported(web, tokenizer_file, monkeypatch):
    asked = []
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *file: asked.append(file) or tokenizer_file
    )
    short = "data.max_tokens=5", "train.total_images=8", "model.objective=token_classification"
    finished = web(*TINY, "data.tokenizer=someone/model", *short, "--name", "hub", "--local")
    assert finished.json and asked == [("someone/model", "tokenizer.json")]
    assert Tokenizer(folder(web, "hub").tokenizer.read_bytes()).is_hugging_face
    assert names_all(finished.err, "100%", "data.max_tokens", 5)
    assert names_all(finished.err, "model.parallel_share", "token_classification")


@pytest.mark.slow
def test_two_workers_resume_exactly(web):
    run_two_ranks("tests.pretrain.test_web", web.storage)
    for rank in "01":
        whole, resumed = torch.load(web.storage / f"weights-{rank}")
        assert all(torch.equal(resumed[name], weight) for name, weight in whole.items())


@pytest.mark.slow
def test_the_objective_sweep_runs_with_every_setting(web, tokenizer_file):
    settings = *TINY[1:], f"data.tokenizer={tokenizer_file}", "train.total_images=16"
    assert web("sweep", "objective", *settings, "--local").json
    trials = [run for run in Run.all(folder(web, "web").storage) if "objective" in run.name]
    objectives = {run.record().settings["model.objective"] for run in trials if run.model.is_file()}
    assert len(objectives) == 5


def train_like_web(storage, name, world, fails_at=None):
    """Trains with the settings of the run "web". Returns the weights, and the steps it took."""
    like, steps = Run(storage, "web"), set()
    config = resolve(read_recipe(str(like.config)), {})
    corpus = open_corpus(DatasetFolder(storage, like.record().about["dataset"]), config)
    task = Pretraining(corpus, Tokenizer(like.tokenizer.read_bytes()), config, world).task()

    def batch(step, slots, **options):
        if step == fails_at:
            raise InterruptedError
        steps.add(step)
        return task.batch(step, slots, **options)

    train(replace(task, batch=batch), config, Run(storage, name), world)
    return task.model.state_dict(), steps


if __name__ == "__main__":
    with as_a_rank() as (root, joined):
        shared = Location.parse(root)
        undisturbed, _ = train_like_web(shared, "two", joined)
        with pytest.raises(InterruptedError):
            train_like_web(shared, "two-stopped", joined, fails_at=3)
        continued, taken = train_like_web(shared, "two-stopped", joined)
        assert taken == {2, 3, 4, 5}
        torch.save((undisturbed, continued), root / f"weights-{joined.rank}")
