import json
import uuid

import pytest
from webdataset.tariterators import group_by_keys, tar_file_expander

from pipeline.data.shards.packing import IndexJob
from pipeline.errors import PipelineError
from pipeline.io.storage import Location
from tests.support.command import Virtex
from tests.support.sources import Sharding, pairs, picture, write_files, write_tar


def captions_of(numbers):
    return {number: [f"picture {number}"] for number in numbers}


@pytest.fixture
def web(tmp_path):
    """As img2dataset leaves it."""
    for tar in range(3):
        members = pairs(range(2 * tar, 2 * tar + 2))
        about = {
            name.replace("txt", "json"): json.dumps({"caption": text, "de": "Bild"})
            for name, text in members.items()
            if name.endswith("txt")
        }
        write_tar(tmp_path / f"web/{tar:05d}.tar", members | about)
        write_files(
            tmp_path / "web", {f"{tar:05d}.parquet": b"PAR1", f"{tar:05d}_stats.json": "{}"}
        )
    return tmp_path / "web"


@pytest.mark.parametrize(
    ("names", "numbers"),
    [
        ([""], range(6)),
        (["{00000..00001}.tar"], range(4)),
        (["*.tar"], range(6)),
        (["00002.tar", "00001.tar"], range(2, 6)),
        (["00001.tar"], range(2, 4)),
    ],
)
def test_tars_are_indexed_where_they_lie(shard, web, names, numbers):
    assert shard(*(web / name for name in names)).json["rejected"] == 0
    assert shard.captions() == captions_of(numbers)
    assert not [name for name in shard.dataset().location.files() if name.endswith(".tar")]


def test_a_flag_picks_a_field_of_the_json_and_a_list_picks_samples(shard, web):
    write_files(web, {"only.list": "001\n00002.tar/004.jpg\n009\n"})
    assert shard(web, "--caption-column", "de", "--only", web / "only.list").json["rejected"] == 1
    assert shard.captions() == {1: ["Bild"], 4: ["Bild"]}
    assert list(shard.rejected()) == ["009"]


@pytest.mark.parametrize(("mode", "folders"), [("w", "*"), ("w:gz", "part{0,1}")])
def test_the_same_key_in_two_tars_is_two_samples(shard, tmp_path, mode, folders):
    for number in range(2):
        members = {"0.jpg": picture(number), "0.txt": f"picture {number}"}
        write_tar(tmp_path / f"web/part{number}/0.tar", members, mode)
    assert shard(tmp_path / f"web/{folders}/0.tar").json
    assert shard.captions() == captions_of(range(2))


def test_real_tars(shard, real_data):
    root = real_data("webdataset")
    result = shard(root / "dalle2-pytorch/{0..1}.tar").json
    assert (result["splits"]["train"]["images"], len(shard.samples())) == (14, 14)
    once = shard(root / "dalle2-pytorch", "--drop-duplicates", name="once").json["splits"]["train"]
    assert (once["images"], once["filtered"]["duplicates"]["images"]) == (7, 7)
    assert "clip-retrieval" in shard(root / "clip-retrieval", name="bare").refusal


def test_members_as_people_pack_them(shard, tmp_path):
    members = [
        ("./x/a.1.JPG", picture(0)),
        ("./x/._a.1.JPG", b"\0"),
        ("./x/a.2.png", picture(1)),
        ("./x/a.2.txt", "picture 1\n"),
        ("./x/a.1.txt", "picture 0"),
        ("b.jpg", picture(2)),
        ("b.json", '{"caption": "picture 2"}'),
        ("bare.jpg", picture(3)),
        ("empty.jpg", picture(4)),
        ("empty.txt", ""),
        ("page.jpg", "<html>"),
        ("page.txt", "Not found"),
    ]
    result = shard(write_tar(tmp_path / "t.tar", members)).json["splits"]["train"]
    assert (result["given"], result["rejected"]) == (6, 1)
    assert shard.captions() == captions_of(range(3)) | {3: [], 4: []}
    assert set(shard.rejected()) == {"t.tar/page.jpg"}


def test_named_fields_are_grouped_as_the_webdataset_library_groups_them(shard, tmp_path):
    members = [
        ("v1.0/s0.input.jpg", picture(0)),
        ("v1.0/s0.outputs.txt", "picture 0"),
        ("v1.0/s1.outputs.txt", "picture 1"),
        ("v1.0/s1.jpg", picture(1)),
        ("s2.input.jpg", picture(9)),
        ("s3.rgb.small.JPG", picture(2)),
        ("s3.txt", "picture 2"),
        ("s2.input.jpg", picture(3)),
        ("s2.outputs.txt", "picture 3"),
    ]
    tar = write_tar(tmp_path / "t.tar", members)
    result = shard(tar).json
    assert (result["rejected"], result["rejected_captions"]) == (0, 0)
    with tar.open("rb") as stream:
        files = tar_file_expander([{"url": "t.tar", "stream": stream}])
        theirs = [
            {field.rpartition(".")[2]: value for field, value in sample.items()}
            for sample in group_by_keys(files)
        ]
    expected = {each["jpg"]: [each["txt"].decode()] for each in theirs if "txt" in each}
    assert {
        picture(n): captions for n, captions in shard.captions().items() if captions
    } == expected
    assert shard.captions() == captions_of(range(4)) | {9: []}


def test_a_name_with_several_dots_never_takes_another_images_caption(shard, tmp_path):
    members = {
        **{
            "a.1.jpg": picture(0),
            "a.1.caption": "picture 0",
            "a.2.jpg": picture(7),
            "a.3.txt": "x",
        },
        **{"b.image.jpg": picture(1), "b.caption.txt": "picture 1", "b.url.txt": "x"},
        **{"c.image.jpg": picture(2), "c.meta.json": '{"caption": "picture 2"}'},
        **{"d.rgb.jpg": picture(8), "d.depth.png": picture(9), "d.txt": "x"},
    }
    assert shard(write_tar(tmp_path / "t.tar", members)).json["rejected"] == 2
    assert shard.captions() == captions_of(range(3)) | {7: []}
    assert "rgb.jpg, depth.png" in shard.rejected()["t.tar/d.rgb.jpg"]


@pytest.mark.parametrize("field", ["de", "de.txt"])
def test_a_flag_picks_one_of_several_text_fields(shard, tmp_path, field):
    tar = write_tar(tmp_path / "t.tar", {"0.jpg": picture(), "0.en.txt": "dog", "0.de.txt": "Hund"})
    assert "en.txt, de.txt" in shard(tar).refusal
    assert shard(tar, "--caption-column", field).json
    assert shard.captions() == {0: ["Hund"]}


def test_a_key_that_repeats_within_a_tar_keeps_its_own_caption(shard, tmp_path):
    members = [
        pair for n in range(2) for pair in (("0.jpg", picture(n)), ("0.txt", f"picture {n}"))
    ]
    assert shard(write_tar(tmp_path / "t.tar", members)).json
    assert shard.captions() == captions_of(range(2))


def test_our_own_tars_keep_all_their_captions(shard, table):
    assert shard(table("image,caption\na.jpg,One\na.jpg,Two\n"), name="own").json
    assert shard(shard.dataset("own").location / "train-000000.tar").json
    assert shard.captions() == {0: ["One", "Two"]}


@pytest.mark.parametrize(
    ("mode", "damage"),
    [
        ("w", lambda tar: tar[:700]),
        ("w", lambda tar: tar[: tar.index(b"001.jpg")]),
        ("w", lambda tar: tar.replace(b"001.jpg", b"xxx.jpg")),
        ("w", lambda tar: tar + tar),
        ("w", lambda tar: b""),
        ("w:gz", lambda tar: tar[:-30]),
    ],
)
def test_a_damaged_tar_never_reads_as_a_shorter_one(shard, tmp_path, mode, damage):
    tar = write_tar(tmp_path / "t.tar", pairs(range(3)), mode)
    tar.write_bytes(damage(tar.read_bytes()))
    assert str(tar) in shard(tar).refusal


def test_mistakes_are_named(shard, web):
    assert "no " + str(web / "00003.tar") in shard(web / "{00000..00003}.tar").refusal
    assert "1,000,000" in shard(web / "{0..99999999999}.tar").refusal
    assert "--size" in shard(web, "--size", 32).refusal
    assert "secret" not in shard("memory://me:secret@place/0.tar").refusal
    write_tar(web / "00003.tar", {"0.jpg": picture(), "0.cls": "7"})
    assert "--caption-column" in shard(web / "00003.tar", name="bare").refusal
    assert shard(web).json["splits"]["train"]["uncaptioned"] == 1


def test_an_interrupted_indexing_goes_on(shard, web, monkeypatch):
    write, written = IndexJob.build, []

    def interrupted_once(job, scratch):
        written.append(job.stem[-1])
        if len(written) == 2:
            raise KeyboardInterrupt
        return write(job, scratch)

    monkeypatch.setattr(IndexJob, "build", interrupted_once)
    assert shard(web).status == 1
    assert shard(web).json
    assert written == list("0112") and shard.captions() == captions_of(range(6))


def test_a_tar_that_was_rewritten_never_gives_wrong_pairs(shard, tmp_path):
    members = {"0.jpg": picture(0), "0.txt": "picture 0"}
    assert shard(write_tar(tmp_path / "t.tar", members)).json
    write_tar(tmp_path / "t.tar", members | {"0.jpg": picture(1)})
    with pytest.raises(PipelineError, match=r"t\.tar.*--name d"):
        shard.captions()


def test_a_flipped_byte_in_one_of_our_own_tars_is_named(shard, table):
    assert shard(table("image,caption\na.jpg,x\n")).json
    tar = shard.dataset().location / "train-000000.tar"
    tar.write_bytes(tar.read_bytes().replace(b"JFIF", b"JFIX"))  # it would still decode
    with pytest.raises(PipelineError, match=r"train-000000\.tar.*a\.jpg"):
        shard.captions()


@pytest.mark.cluster
def test_sources_on_object_storage(bucket, web, tmp_path, monkeypatch):
    monkeypatch.setenv("VIRTEX_CACHE", str(tmp_path / "cache"))
    write_tar(web / "00002.tar", pairs(range(4, 6)), "w:gz")
    rows = "".join(f".\\{n:03d}.JPG;picture {n}\r\n" for n in range(6))
    write_files(tmp_path, {"lists/t.csv": "Image;Caption\r\n" + rows})
    write_files(tmp_path / "tree", pairs(range(6)))
    root = Location.parse(f"{bucket}/{uuid.uuid4().hex}")
    for name in Location.parse(tmp_path).files():
        (root / name).upload(tmp_path / name)
    shard = Sharding(Virtex(f"{root}/store"))
    sources = {
        "tars": [root / "web/{00000..00002}.tar"],
        "tree": [root / "tree"],
        "table": [root / "lists/t.csv", "--images", root / "tree"],
    }
    for name, arguments in sources.items():
        assert shard(*arguments, name=name).json["rejected"] == 0
        assert shard.captions(name) == captions_of(range(6))
