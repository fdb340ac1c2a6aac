"""JSON lists, Karpathy's split file, conversations, split columns and tables of URLs."""

import json
import shlex

import pytest

from pipeline.data.sources import json_files
from tests.support.sources import picture, write_files

CAPTIONS = {0: ["A dog", "It runs"], 1: ["A cat"]}
PAIRS = [("a.jpg", "A dog"), ("b.jpg", "A cat"), ("a.jpg", "It runs")]
BLIP = [{"caption": text, "image": name, "image_id": "coco_7"} for name, text in PAIRS]


def llava(name, *answers):
    turns = []
    for number, answer in enumerate(answers):
        question = "Why?" if number else "<image>\nDescribe it."
        turns += [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return {"id": "7", "image": name, "conversations": turns}


def messages(question, answer):
    roles = {"system": "Be brief.", "user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": content} for role, content in roles.items()]}


def typed(image, answer):
    return messages([image, {"type": "text", "text": "What?"}], [{"type": "text", "text": answer}])


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


SAME_LIST = {
    "blip.json": json.dumps(BLIP),
    "lavis.json": json.dumps([{"image": f"{'ab'[n]}.jpg", "caption": CAPTIONS[n]} for n in (0, 1)]),
    "notepad.JSON": "\ufeff\r\n" + json.dumps(BLIP, indent=2).replace("\n", "\r\n"),
    "powershell.json": json.dumps(BLIP).encode("utf-16"),
    "lines.json": lines(BLIP),
    "nan.json": json.dumps([BLIP[0], BLIP[1] | {"score": float("nan")}, BLIP[2]]),
    "llava.json": json.dumps([llava(*pair) for pair in PAIRS]),
    "llava.jsonl": lines(llava(*pair) for pair in PAIRS),
    "images.json": json.dumps([messages("<image>?", t) | {"images": [n]} for n, t in PAIRS]),
    "qwen.jsonl": lines(typed({"type": "image", "image": n}, t) for n, t in PAIRS),
    "openai.jsonl": lines(
        typed({"type": "image_url", "image_url": {"url": n}}, t) for n, t in PAIRS
    ),
    "placeholder.jsonl": lines(typed({"type": "image"}, t) | {"images": [n]} for n, t in PAIRS),
}


@pytest.mark.parametrize("name", SAME_LIST)
def test_a_list_reads_the_same_in_every_form(shard, table, name):
    result = shard(table(SAME_LIST[name], name)).json
    assert (result["rejected"], result["rejected_captions"]) == (0, 0)
    assert shard.captions() == CAPTIONS


def test_what_a_conversation_does_not_give_is_listed(shard, table):
    late = llava("b.jpg", "Hello", "A cat")
    late["conversations"][0]["value"], late["conversations"][2]["value"] = "Hi", "<image>"
    rows = [
        {"conversations": llava("", "Only text")["conversations"]},
        llava("a.jpg", "A dog", "Because"),
        late,
        llava(["a.jpg", "b.jpg"], "Two"),
        {"image": "c.jpg", "conversations": [{"from": "human", "value": "<image>"}]},
    ]
    result = shard(table(json.dumps(rows), "t.json")).json
    assert shard.captions() == {0: ["A dog"], 1: ["A cat"], 2: []}
    assert (result["rejected"], result["rejected_captions"]) == (2, 3)
    assert set(shard.rejected()) == {"t.json entry 1", "t.json entry 4"}
    assert set(shard.rejected("caption")) == {"a.jpg", "b.jpg", "c.jpg"}


def test_a_caption_column_is_still_preferred_to_a_conversation(shard, table):
    file = table(lines([llava("a.jpg", "A dog") | {"title": "Rex"}]), "t.jsonl")
    assert "--caption-column conversations" in shard(file).err
    assert shard.captions() == {0: ["Rex"]}
    assert shard(file, "--caption-column", "conversations", name="answers").json
    assert shard.captions("answers") == {0: ["A dog"]}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("[]", "is empty"),
        ('["a.jpg"]', "entry 1 is 'a.jpg', not an object"),
        ("[" * 100_000, "list of lists"),
        (json.dumps(BLIP, indent=1)[:-30], "line 14"),
        ('[{"image": "a.jpg", "label": 3}]', "--caption-column"),
        ('[{"image": "data:image/png;base64,AA", "caption": "x"}]', "Save the images as files"),
    ],
    ids=range(6),
)
def test_a_bad_list_is_refused_before_anything_is_stored(shard, table, content, said):
    message = shard(table(content, "t.json")).refusal
    assert said in message and "t.json" in message
    assert not shard.dataset().location.is_folder()


def test_a_large_list_is_never_parsed_whole(shard, table, monkeypatch):
    monkeypatch.setattr(json_files, "MOST_BYTES_PARSED_WHOLE", 10)
    assert shard(table(json.dumps(BLIP), "t.json")).json
    assert "after entry 2" in shard(table(json.dumps(BLIP)[:-9], "t.json"), name="cut").refusal


def test_karpathys_restval_is_training_data(shard, tmp_path):
    splits = ["train", "restval", "val", "test"]
    folders = ["train2014", "val2014", "val2014", "val2014"]
    images = [
        {
            "filepath": folder,
            "filename": f"{n}.jpg",
            "cocoid": 70 + n,
            "split": split,
            "sentences": [{"raw": f"Picture {n}.", "tokens": ["x"]}, {"tokens": ["a", "b"]}],
        }
        for n, (split, folder) in enumerate(zip(splits, folders, strict=True))
    ]
    files = {f"{folder}/{n}.jpg": picture(n) for n, folder in enumerate(folders)}
    files["splits/coco.json"] = json.dumps({"dataset": "coco", "images": images})
    file = write_files(tmp_path / "coco", files) / "splits/coco.json"
    assert list(shard(file).json["splits"]) == ["train", "val", "test"]
    for split, numbers in {"train": (0, 1), "val": (2,), "test": (3,)}.items():
        assert shard.captions(split=split) == {n: [f"Picture {n}.", "a b"] for n in numbers}
    assert [row["image_id"] for row in shard.subset(split="val").index_rows()] == [72]
    assert list(shard(file, "--split", "val", name="one").json["splits"]) == ["val"]
    assert "train, val, test" in shard(file, "--split", "other", name="none").refusal


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.json"])
def test_a_split_column_counts_with_or_without_the_flag(shard, table, name):
    cells = [("a.jpg", "A dog", " Train."), ("b.jpg", "A cat", "validation"), ("c.jpg", "Lost", "")]
    rows = [dict(zip(("image", "caption", "Split"), row, strict=True)) for row in cells]
    csv = "".join(f"{','.join(row)}\n" for row in [rows[0], *cells])
    file = table({"t.csv": csv, "t.jsonl": lines(rows), "t.json": json.dumps(rows)}[name], name)
    assert shard(file).json["rejected"] == 1
    assert shard(file, "--split-column", "Split").json["rejected"] == 1  # the same dataset
    assert (shard.captions(), shard.captions(split="val")) == ({0: ["A dog"]}, {1: ["A cat"]})
    assert "split" in shard.rejected()["c.jpg"]
    assert 'Did you mean "Split"' in shard(file, "--split-column", "splitt", name="x").refusal


@pytest.mark.parametrize("values", [("train", "train"), ("Lego City", "Duplo"), ("0", "1")])
def test_a_column_that_divides_nothing_leaves_one_split(shard, table, values):
    file = table("image,caption,set\na.jpg,A dog,{}\nb.jpg,A cat,{}\n".format(*values))
    assert shard(file).json["rejected"] == 0
    assert shard.captions() == {0: ["A dog"], 1: ["A cat"]}


def test_rows_without_a_split_never_join_the_only_named_one(shard, table):
    assert shard(table("image,caption,split\na.jpg,A dog,val\nb.jpg,A cat,\n")).json
    assert (shard.captions(split="val"), list(shard.rejected())) == ({0: ["A dog"]}, ["b.jpg"])


def test_a_shifted_row_makes_no_split(shard, table):
    file = table("image,caption,split\na.jpg,A dog,train\nb.jpg,A cat, asleep,train\n")
    assert list(shard(file, "--split-column", "split").json["splits"]) == ["train"]
    assert "has 4 cells" in shard.rejected()["b.jpg"]


def test_a_column_of_many_values_is_no_split_column(shard, table, photos):
    file = table("image,caption,id\n" + "".join(f"a.jpg,x,{n}\n" for n in range(30)))
    assert "over 20 values" in shard(file, "--split-column", "id").refusal
    write_files(photos, {"a.txt": "A dog"})
    assert "--split-column" in shard(photos, "--split-column", "id").refusal


@pytest.mark.parametrize(
    ("name", "content", "flags", "first"),
    [
        ("my t.csv", "URL,TEXT\nhttps://x.invalid/1,A dog\n", ("csv", "URL", "TEXT"), False),
        ("t.tsv", "A dog, wet\thttps://x.invalid/1\n", ("tsv", "url", "caption"), True),
        ("t.tsv", "https://x.invalid/1.jpg\tA dog\n", ("tsv", "url", "caption"), True),
        ("t.csv", "url;text\nhttps://x.invalid/1;A dog\n", ("csv", "url", "text"), True),
        (
            "t.json",
            '[{"image_url": "http://x.invalid/1", "caption": "A"}]',
            ("json", "image_url", "caption"),
            False,
        ),
    ],
)
def test_urls_are_refused_with_the_command_that_fetches_them(
    shard, table, name, content, flags, first
):
    file = table(content, name)
    message = shard(file).refusal
    program, *words = shlex.split(message.splitlines()[-2])
    command = dict(zip(words[::2], words[1::2], strict=True))
    assert (program, command["--url_list"]) == ("img2dataset", str(file))
    assert (command["--input_format"], command["--url_col"], command["--caption_col"]) == flags
    assert command["--output_format"] == "webdataset" and ("First" in message) == first


def test_karpathys_file_of_flickr_has_no_folders(shard, tmp_path):
    images = [
        {
            "sentids": [2 * n, 2 * n + 1],
            "imgid": n,
            "sentences": [
                {"tokens": ["a"], "raw": f"Picture {n}{end}", "imgid": n, "sentid": 2 * n + number}
                for number, end in enumerate(".!")
            ],
            "split": split,
            "filename": f"{n}.jpg",
        }
        for n, split in enumerate(["train", "test", "train", "val"])
    ]
    files = {f"flickr30k-images/{n}.jpg": picture(n) for n in range(4)}
    files["dataset_flickr30k.json"] = json.dumps({"images": images, "dataset": "flickr30k"})
    result = shard(write_files(tmp_path / "f", files) / "dataset_flickr30k.json").json
    counts = {name: (each["images"], each["captions"]) for name, each in result["splits"].items()}
    assert counts == {"train": (2, 4), "val": (1, 2), "test": (1, 2)}
    assert shard.samples()["2.jpg"].captions == ["Picture 2.", "Picture 2!"]


def test_a_blip_list_lies_beside_the_folder_of_its_images(shard, tmp_path):
    rows = [{"image": f"val2014/{n}.jpg", "caption": CAPTIONS[n]} for n in (0, 1)]
    files = {f"images/val2014/{n}.jpg": picture(n) for n in (0, 1)}
    root = write_files(tmp_path / "coco", files | {"annotations/coco_test.json": json.dumps(rows)})
    assert shard(root / "annotations/coco_test.json").json["rejected"] == 0
    assert shard.captions() == CAPTIONS


def answers(*texts):
    turns = [("user", "<image>Who?"), ("assistant", texts[0]), ("user", "Why?<image>")]
    return [{"content": text, "role": role} for role, text in [*turns, ("assistant", texts[1])]]


def typed_values(image, answer):
    question = [{"type": "image_url", "value": image}, {"type": "text", "value": "Who?"}]
    return messages(question, [{"type": "text", "value": answer}])


@pytest.mark.parametrize(
    ("name", "row", "image"),
    [
        ("demo/llava.json", llava("demo/images/1.png", "A dog", "Yes"), "demo/images/1.png"),
        (
            "data/mllm.json",
            {"messages": answers("A dog", "Yes"), "images": ["pictures/1.jpg"] * 2},
            "data/pictures/1.jpg",
        ),
        ("data/v1.jsonl", typed_values("data/pictures/1.jpg", "A dog"), "data/pictures/1.jpg"),
    ],
    ids=["llava", "the same image twice", "parts with values"],
)
def test_conversations_as_fine_tuning_tools_lay_them_out(shard, tmp_path, name, row, image):
    is_lines = name.endswith(".jsonl")
    content = lines([row]) if is_lines else json.dumps([row], indent=2)
    root = write_files(tmp_path / "tool", {name: content, image: picture(0)})
    assert shard(root / name, *(("--images", root) if is_lines else ())).json["rejected"] == 0
    assert shard.captions() == {0: ["A dog"]}


def test_cocos_ids_may_be_written_as_floats(shard, table):
    images = [{"id": 7, "file_name": "a.jpg"}, {"id": 8.0, "file_name": "b.jpg"}]
    annotations = [{"image_id": 7.0, "caption": "A dog"}, {"image_id": "8", "caption": "A cat"}]
    assert shard(table(json.dumps({"images": images, "annotations": annotations}), "t.json")).json
    rows = {repr(row["image_id"]): row["captions"] for row in shard.subset().index_rows()}
    assert rows == {"7": ["A dog"], "8": ["A cat"]}
