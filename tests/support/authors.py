"""Small random checkpoints in the authors' layout, made of torch's own modules."""

import copy

import torch
import torchvision
from torch import nn

from pipeline.data.scenes.drawing import scene
from pipeline.data.tokenizer import Tokenizer

WIDTH, POSITIONS = 128, 12


def scene_tokenizer(size=60):
    captions = [caption for number in range(40) for caption in scene("tests", number).captions()]
    return Tokenizer.train(captions, size)


def authors_model(objective, tokens=60, *, depth=2):
    """Its weights are large enough that different images get different captions."""
    torch.manual_seed(0)
    resnet = torchvision.models.resnet18()
    resnet.fc = nn.Identity()
    textual = nn.Module()
    model = nn.ModuleDict({"visual": nn.ModuleDict({"cnn": resnet}), "textual": textual})
    if objective in ("token_classification", "multilabel"):
        textual.output = nn.Linear(512, tokens)
        return model.eval()

    textual.visual_projection = nn.Linear(512, WIDTH)
    textual.embedding = nn.ModuleDict(
        {
            "words": nn.Embedding(tokens, WIDTH),
            "positions": nn.Embedding(POSITIONS, WIDTH),
            "layer_norm": nn.LayerNorm(WIDTH, eps=1e-8),
        }
    )
    layer = nn.TransformerDecoderLayer(
        WIDTH, WIDTH // 64, 4 * WIDTH, activation="gelu", batch_first=True
    )
    textual.transformer = nn.TransformerDecoder(layer, depth)
    textual.output = nn.Linear(WIDTH, tokens)
    textual.output.weight = textual.embedding.words.weight
    if objective == "bicaptioning":
        model["backward_textual"] = backward = copy.deepcopy(textual)
        for shared in ("visual_projection", "embedding", "output"):
            setattr(backward, shared, getattr(textual, shared))
    for name, weight in model.named_parameters():
        if "textual" in name:
            gain = "norm" in name and name.endswith("weight")
            nn.init.normal_(weight, mean=float(gain), std=0.15)
    return model.eval()


def save_checkpoint(model, path):
    torch.save({"model": model.state_dict(), "iteration": 0}, path)
    return path


def import_random(virtex, folder, name, objective="bicaptioning"):
    checkpoint = save_checkpoint(authors_model(objective), folder / f"{name}.pth")
    (folder / "tokens.model").write_bytes(scene_tokenizer().model)
    arguments = ("--name", name, "--objective", objective, "data.image_size=64", "--json")
    return virtex("import", checkpoint, "--tokenizer", folder / "tokens.model", *arguments).json
