import os
from datetime import UTC, datetime

import pytest
from braceexpand import braceexpand
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.data.sources import patterns
from pipeline.data.sources.readers import open_images
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location
from tests.support.sources import write_files

PATTERNS = st.recursive(
    st.sampled_from(
        ["", "a", ",", "{}", "{1..3}", "{2..-2}", "{00..10..4}", "{c..a}", "{Y..b..2}"]
    ),
    lambda inner: st.lists(inner, max_size=3).flatmap(
        lambda parts: st.sampled_from(["".join(parts), "{" + ",".join(parts) + "}"])
    ),
    max_leaves=5,
)


@settings(derandomize=True, database=None, deadline=None)
@given(PATTERNS)
def test_the_count_is_that_of_the_expansion(pattern):
    assert patterns.count_expansions(pattern) == len(list(braceexpand(pattern, escape=False)))


@pytest.mark.parametrize(
    "given",
    [
        ["{-99999999999..0}"],
        ["{a..z}" * 9],
        ["{0,1}" * 40],
        ["{a,{b,{0..9999}{0..9999}}}"],
        ["{0.." + "9" * 40 + "}"],
        ["a{1..600000}", "b{1..600000}"],
    ],
)
def test_too_many_tars_are_refused_without_expanding(given, monkeypatch):
    monkeypatch.delattr(patterns, "_matches")
    with pytest.raises(UsageError, match="1,000,000"):
        open_images([f"/data/{pattern}.tar" for pattern in given])


def test_the_matches_of_a_star_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_FILES", 2)
    write_files(tmp_path, {f"{n}.tar": "" for n in range(3)})
    with pytest.raises(UsageError, match=r"\*\.tar.* 2 "):
        open_images([f"{tmp_path}/*.tar"])


@pytest.mark.parametrize("pattern", ["{0..9", "0..9}", "}{{0..9}", "{" * 999 + "}" * 999])
def test_malformed_braces_are_refused(pattern):
    with pytest.raises(UsageError, match="brace"):
        open_images([f"/data/{pattern}.tar"])


def identity(folder):
    return open_images([f"{folder}/0.tar"])[0].identity


def day(number):
    return datetime(2025, 1, number, tzinfo=UTC)


@pytest.mark.parametrize(
    "metadata",
    [
        pytest.param(lambda n: {"etag": f"CJ{n}=", "mtime": day(1)}, id="gcsfs"),
        pytest.param(lambda n: {"etag": f'"0x8D{n}"', "last_modified": day(1)}, id="adlfs"),
        pytest.param(lambda n: {"mtime": day(n)}, id="sftp"),
    ],
)
def test_a_rewritten_tar_of_the_same_size_has_another_identity(metadata, monkeypatch):
    identities = []
    for version in (1, 1, 2):
        monkeypatch.setattr(Location, "info", lambda _, n=version: {"size": 10240, **metadata(n)})
        identities.append(identity("/data"))
    assert identities[0] == identities[1] != identities[2]


def test_local_and_s3_tars_keep_the_identities_that_datasets_have_stored(tmp_path, monkeypatch):
    os.utime(write_files(tmp_path, {"0.tar": "tar"}) / "0.tar", (0, 1234.5))
    assert identity(tmp_path) == fingerprint([str(tmp_path), ["0.tar"], [[3, 1234]], []])
    about = {"size": 3, "ETag": '"abc"', "LastModified": day(1)}
    monkeypatch.setattr(Location, "info", lambda _: about)
    assert identity("/data") == fingerprint(["/data", ["0.tar"], [[3, '"abc"']], []])
