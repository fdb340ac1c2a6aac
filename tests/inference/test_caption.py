import io
import json
import os
import shutil
import subprocess
import sys
import uuid
from html.parser import HTMLParser

import pytest
from PIL import Image

from pipeline.captioning import caption_images
from pipeline.data.scenes.drawing import scene
from pipeline.errors import UsageError
from pipeline.io.storage import Location
from tests.support.authors import import_random
from tests.support.command import REPOSITORY, Virtex

NAMES = ["000000000007.jpg", "COCO_val2014_000000000042.jpg", "a dog.JPG", "more/b.jpeg", "z.jpg"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The command, on a storage with the run "theirs"."""
    folder = tmp_path_factory.mktemp("captioning")
    virtex = Virtex(folder / "store")
    import_random(virtex, folder, "theirs")
    return virtex


@pytest.fixture
def photos(tmp_path):
    for number, name in enumerate(NAMES):
        (Location.parse(tmp_path / "photos") / name).write_bytes(scene("photos", number).jpeg())
    return tmp_path / "photos"


def texts(result):
    return [row["caption"] for row in result["captions"]]


def test_a_caption_is_the_same_in_any_batch_and_from_python(store, photos):
    finished = store("caption", "theirs", photos, "--json")
    together = finished.json
    assert [row["image"] for row in together["captions"]] == [f"{photos}/{n}" for n in NAMES]
    assert len(set(texts(together))) > 2
    assert "5/5" in finished.err

    files = [photos / name for name in reversed(NAMES)]
    apart = store("caption", "theirs", *files, "--batch-size", 2, "--json").json
    assert texts(apart)[::-1] == texts(together)
    assert [row["log_prob"] for row in apart["captions"]][::-1] == pytest.approx(
        [row["log_prob"] for row in together["captions"]], abs=1e-3
    )
    assert caption_images("theirs", photos, store.storage) == together
    opened = caption_images("theirs", map(Image.open, files), store.storage, batch_size=1)
    assert texts(opened) == texts(apart)
    assert texts(store("caption", "theirs", photos, "--beam", 1, "--json").json) != texts(together)


def test_the_python_function_needs_neither_ray_nor_mlflow(store, photos):
    code = (
        "import sys; sys.modules.update(ray=None, mlflow=None, detectron2=None)\n"
        "from pipeline.captioning import caption_images\n"
        "print(len(caption_images('theirs', sys.argv[1], sys.argv[2])['captions']))"
    )
    command = [sys.executable, "-c", code, photos, store.storage]
    assert subprocess.check_output(command, cwd=REPOSITORY, text=True) == "5\n"


def test_text_json_and_coco_output(store, photos, tmp_path):
    result = json.loads(store("caption", "theirs", photos, "--format", "json").out)
    lines = store("caption", "theirs", photos).out.splitlines()
    assert lines == [f"{row['image']}\t{row['caption']}" for row in result["captions"]]

    assert store("caption", "theirs", photos, "--out", tmp_path / "new/results.json").status == 0
    assert os.listdir(tmp_path / "new") == ["results.json"]
    assert json.loads((tmp_path / "new/results.json").read_text()) == [
        {"image_id": key, "caption": text}
        for key, text in zip([7, 42, *NAMES[2:]], texts(result), strict=True)
    ]


def test_ids_come_from_an_annotation_file_and_are_never_shared(store, photos, tmp_path):
    images = [{"id": 100 + n, "file_name": f"val\\{name}"} for n, name in enumerate(NAMES)]
    (tmp_path / "ids.json").write_text(json.dumps({"images": images}))
    listed = ("caption", "theirs", photos, "--ids", tmp_path / "ids.json", "--json")
    assert [row["image_id"] for row in store(*listed).json["captions"]] == [*range(100, 105)]

    shutil.copy(photos / "z.jpg", photos / "more/7.jpg")
    assert "more/7.jpg" in store(*listed).refusal
    rows = store("caption", "theirs", photos, photos / "z.jpg", "--json").json["captions"]
    assert len({row["image_id"] for row in rows}) == len(rows) == 7


def test_unreadable_images_are_reported_and_the_rest_go_on(store, photos):
    before = store("caption", "theirs", photos, "--json").json
    (photos / "0.jpg").write_bytes(b"")
    (photos / "00.jpg").write_bytes((photos / "z.jpg").read_bytes()[:700])
    (photos / "link.png").symlink_to(photos / "gone")
    (photos / "phone.heic").write_bytes(b"")
    (photos / "notes.doc").write_bytes(b"")
    (photos / "._z.jpg").write_bytes(b"")
    finished = store("caption", "theirs", photos, "--batch-size", 2, "--json")

    assert texts(finished.json) == texts(before)
    bad = [f"{photos}/{name}" for name in ("0.jpg", "00.jpg", "link.png", "phone.heic")]
    assert [row["image"] for row in finished.json["unreadable"]] == bad
    assert all(name in finished.err for name in [*bad, "notes.doc"])
    assert "0.jpg" in store("caption", "theirs", photos / "0.jpg").refusal


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name == "src"]

    def handle_data(self, data):
        self.text += data


def test_attention_gives_a_picture_per_image_and_one_page(store, photos, tmp_path):
    odd = '<b>"$x#&amp;?.jpg'
    for name in (odd, "more/z.jpg", os.fsdecode(b"caf\xe9.jpg")):
        shutil.copy(photos / "z.jpg", photos / name)
    maps = tmp_path / "maps"
    result = store("caption", "theirs", photos, "--attention", maps, "--json").json
    assert texts(result) == texts(store("caption", "theirs", photos, "--json").json)

    page = Page((maps / "index.html").read_text())
    assert odd in page.text
    assert "b" not in page.tags
    assert sorted(os.listdir(maps)) == [*page.sources, "index.html"]
    for row, source in zip(result["captions"], page.sources, strict=True):
        assert row["attention"] == str(maps / source)
        assert row["caption"] in page.text
        assert Image.open(maps / source).width // 224 == min(6, 1 + len(row["caption"].split()))
    assert len(page.sources) == 8


def test_a_dataset_split_gives_what_its_files_do(store, scenes, tmp_path):
    root = scenes("coco", 12)
    assert store("shard", root, "--name", "scenes", "--local").status == 0
    by_id = [
        {row["image_id"]: row["caption"] for row in finished.json["captions"]}
        for finished in (
            store("caption", "theirs", "--data", "scenes", "--json", "--out", tmp_path / "r.json"),
            store("caption", "theirs", root / "val2017", "--json"),
        )
    ]
    assert by_id[0] == by_id[1]
    references = root / "annotations/captions_val2017.json"
    scored = store("score", tmp_path / "r.json", references, "--json").json
    assert (scored["images"], scored["missing"], scored["unknown"]) == (6, [], [])

    some = ("caption", "theirs", "--data", "scenes", "--json", "--limit", 8, "--split")
    assert len(store(*some, "train").json["captions"]) == 8
    assert "train, val" in store(*some, "test").refusal


@pytest.mark.cluster
def test_everything_may_be_on_object_storage(store, photos, bucket, scenes, tmp_path):
    url = f"{bucket}/{uuid.uuid4().hex}"
    remote, root = Virtex(f"{url}/store"), Location.parse(url)
    import_random(remote, tmp_path, "theirs")
    for name in NAMES:
        (root / "photos" / name).upload(photos / name)
    outputs = ("--attention", f"{url}/maps", "--out", f"{url}/results.json", "--json")
    result = remote("caption", "theirs", f"{url}/photos/", *outputs).json

    assert texts(result) == texts(store("caption", "theirs", photos, "--json").json)
    assert [row["caption"] for row in (root / "results.json").read_json()] == texts(result)
    Image.open(io.BytesIO(Location.parse(result["captions"][0]["attention"]).read_bytes())).load()
    assert remote("shard", scenes("coco", 12), "--name", "scenes", "--local").status == 0
    assert len(remote("caption", "theirs", "--data", "scenes", "--json").json["captions"]) == 6


def test_a_run_that_cannot_generate_says_so(virtex, photos, tmp_path):
    import_random(virtex, tmp_path, "masked", "masked_lm")
    assert "masked_lm" in virtex("caption", "masked", photos).refusal
    with pytest.raises(UsageError, match="masked_lm"):
        caption_images("masked", photos, virtex.storage)


def test_an_unfinished_run_says_so(store, virtex, photos):
    skipped = shutil.ignore_patterns("result.json", "*.safetensors")
    shutil.copytree(store.storage / "runs", virtex.storage / "runs", ignore=skipped)
    assert '"theirs"' in virtex("caption", "theirs", photos).refusal


def test_mistakes_are_explained(store, photos, tmp_path):
    def refusal(*arguments):
        return store("caption", "theirs", *arguments).refusal

    (tmp_path / "empty").mkdir()
    assert '"theirs"' in store("caption", "their", photos).refusal
    assert "absent.jpg" in refusal(photos, tmp_path / "absent.jpg")
    assert str(tmp_path / "empty") in refusal(tmp_path / "empty")
    assert "--data" in refusal()
    assert "--data" in refusal(photos, "--data", "scenes")
    assert "--data" in refusal(photos, "--split", "val")
    assert "beam" in refusal(photos, "--beam", 0)
    assert "1024" in refusal(photos, "--batch-size", 5000)
    assert "penalty" in refusal(photos, "--length-penalty", "nan")
    assert "--out" in refusal(photos, "--json", "--format", "coco")
    assert str(tmp_path) in refusal(photos, "--out", tmp_path)
    assert "z.jpg" in refusal(photos, "--out", photos / "z.jpg/results.json")
    assert "z.jpg" in refusal(photos, "--attention", photos / "z.jpg")
