import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.command import Virtex
from tests.support.sources import Sharding, pairs, picture, write_files, write_tar

FILTERS = "--min-caption-length", 4, "--max-caption-length", 12, "--min-side", 40
NOISY = {
    **pairs(range(4)),
    **{"short.jpg": picture(4), "short.txt": "img", "long.jpg": picture(5), "long.txt": "x" * 13},
    **{"icon.jpg": picture(size=(90, 39)), "icon.txt": "an icon"},
    **{f"copy{n}.jpg": picture(0) for n in range(30)},
    **{f"copy{n}.txt": "picture 0" for n in range(30)},
}


@pytest.mark.parametrize("kind", ["tree", "tars"])
def test_each_filter_has_its_count_and_none_fails_the_command(shard, tmp_path, kind):
    source, more = tmp_path / "source", []
    if kind == "tree":
        write_files(source, NOISY)
        more = ["--shard-size", 5]
    else:
        for tar, early in enumerate((True, False)):
            write_tar(
                source / f"{tar}.tar", {n: c for n, c in NOISY.items() if (n < "copy2") == early}
            )
    assert shard(source, *more, name="all").json["rejected"] == 0
    result = shard(source, *FILTERS, "--drop-duplicates", *more).json["splits"]["train"]
    took = {name: counts["images"] for name, counts in result["filtered"].items()}
    assert took == {"caption_length": 2, "image_side": 1, "duplicates": 30}
    assert (result["given"], result["rejected"], len(shard.rejected())) == (37, 33, 33)
    assert shard.captions() == {n: [f"picture {n}"] for n in range(4)}
    assert "virtex delete dataset d" in shard(source, *FILTERS, *more).refusal


def test_an_image_stays_with_the_captions_that_pass(shard, table):
    file = table("image,caption\na.jpg,x\na.jpg,A dog\na.jpg,A dog\n")
    filtered = shard(file, *FILTERS, "--drop-duplicates").json["splits"]["train"]["filtered"]
    assert shard.captions() == {0: ["A dog"]}
    assert filtered["caption_length"] == filtered["duplicates"] == {"images": 0, "captions": 1}


def test_a_copy_that_another_filter_takes_does_not_cost_the_original(shard, table, photos):
    write_files(photos, {f"{n}.jpg": picture(0) for n in range(9)})
    rows = "".join(f"{n}.jpg,x\n" for n in range(9))
    assert shard(table(f"image,caption\n{rows}a.jpg,A dog\n"), *FILTERS, "--drop-duplicates").json
    assert shard.captions() == {0: ["A dog"]}


def test_a_filter_that_leaves_nothing_is_named(shard, table):
    message = shard(table("image,caption\na.jpg,A dog\n"), "--min-side", 500).refusal
    assert "--min-side" in message


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 7), st.sampled_from(["", "x", "A dog", "A cat"]))))
def test_every_image_given_is_accepted_or_rejected_once(rows):
    images = [picture(0), picture(0), picture(1), picture(size=(9, 9)), picture(2)[:-9], b""]
    lines = "".join(f"{number}.jpg,{caption}\n" for number, caption in rows)
    with tempfile.TemporaryDirectory() as scratch:
        files = {f"{n}.jpg": content for n, content in enumerate(images)}
        files |= {"good.jpg": picture(3), "t.csv": f"image,caption\ngood.jpg,A bird\n{lines}"}
        shard = Sharding(Virtex(Path(scratch) / "store"))
        source = write_files(Path(scratch), files) / "t.csv"
        result = shard(
            source, *FILTERS, "--drop-duplicates", "--shard-size", 3, "--max-rejected", 1
        ).json
        named = {"good.jpg", *(f"{number}.jpg" for number, _ in rows)}
        assert sorted([*shard.samples(), *shard.rejected()]) == sorted(named)
        assert result["splits"]["train"]["images"] + result["rejected"] == len(named)
