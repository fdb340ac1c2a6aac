import json

import pytest
from pycocoevalcap.spice import get_stanford_models

from pipeline.data.tokenizer import Tokenizer
from pipeline.inference import scoring

TEXTS = {1: "a dog runs on the beach", 2: "two cats sleep in a box", 3: "the red bus is at a stop"}


@pytest.fixture
def score(virtex, tmp_path):
    def run(results, *more, references=None):
        rows = [{"image_id": key, "caption": f"{text.upper()}."} for key, text in TEXTS.items()]
        files = tmp_path / "results.json", tmp_path / "references.json"
        for file, content in zip(
            files, (results, references or {"annotations": rows}), strict=True
        ):
            file.write_text(content if isinstance(content, str) else json.dumps(content))
        return virtex("score", *files, "--json", *more)

    return run


def rows(texts):
    return [{"image_id": key, "caption": text} for key, text in texts.items()]


def test_known_answers_without_java(virtex, real_data, monkeypatch):
    monkeypatch.setenv("PATH", "")
    files = (
        real_data("caption_scores") / f"fakecap_subset_{n}.json" for n in ("results", "references")
    )
    metrics = virtex("score", *files, "--json").json["metrics"]
    for name, known in {"CIDEr": 60.1287, "BLEU4": 18.7712, "ROUGE_L": 40.2497}.items():
        assert metrics[name] == pytest.approx(known, abs=0.001)


def test_captions_are_matched_by_id_not_by_order_or_type(score):
    shuffled = {"3": TEXTS[3], 1: TEXTS[1].replace(" ", "\r"), 2.0: TEXTS[2]}
    result = score(rows(shuffled)).json
    assert result["metrics"]["CIDEr"] == pytest.approx(1000)
    assert result["metrics"]["BLEU4"] == pytest.approx(100)
    assert (result["images"], result["missing"], result["unknown"]) == (3, [], [])
    assert score(rows({1: TEXTS[2], 2: TEXTS[3], 3: ""})).json["metrics"]["BLEU4"] < 1


def test_a_part_is_scored_only_on_request(score):
    part = rows({1: TEXTS[1], 2: TEXTS[2], 99: "a stray"})
    assert "--subset" in score(part).refusal
    finished = score(part, "--subset")
    assert (finished.json["missing"], finished.json["unknown"]) == (["3"], ["99"])
    assert finished.json["metrics"]["ROUGE_L"] == pytest.approx(100) and "99" in finished.err


LANGUAGES = {
    "Vietnamese": ["Một con bò đang ăn cỏ.", "Hai quả bơ ở trên bàn"],
    "German": ["Ein großer Bär läuft über 20 m²", "Zwei Mädchen sitzen im Café\u2026"],
    "Greek": ["Ένας σκύλος τρέχει ΣΤΟΥΣ ΑΓΡΟΥΣ", "Δύο παιδιά κάθονται μαζί εκεί"],
    "Chinese": ["一只黑狗\uff0c在草地上奔跑。", "两个孩子坐在海边看船"],
    "Japanese": ["犬が\uff12匹、ｿﾌｧで寝ている", "子どもがボールで遊ぶ"],
    "Thai": ["สุนัขสีดำกำลังว่ายน้ำ", "เด็กสองคน\u200bนั่งริมทะเล"],
    "Korean": ["검은 개가 풀밭을 달린다", "두 아이가 바닷가에 앉아 있다"],
    "Hindi": ["एक कुत्ता सड़क पर है।", "दो बच्चे नाव देख रहे हैं"],
    "Persian": ["یک سگ در آب می\u200cدود", "دو کودک کنار دریا نشسته\u200cاند"],  # noqa: RUF001
}


@pytest.mark.parametrize("keep_text", [False, True])
@pytest.mark.parametrize("language", LANGUAGES)
def test_a_perfect_model_scores_perfectly(score, language, keep_text):
    texts = dict(zip("ab", LANGUAGES[language], strict=True))
    tokenizer = Tokenizer.train(texts.values(), 100, keep_text=keep_text)
    written = {key: tokenizer.decode(tokenizer.encode(text, 100)) for key, text in texts.items()}
    perfect = {"CIDEr": 1000, "ROUGE_L": 100} | {f"BLEU{n}": 100 for n in range(1, 5)}
    assert score(rows(written), references=rows(texts)).json["metrics"] == pytest.approx(perfect)
    references = {key: [text] for key, text in texts.items()}
    told = scoring.caption_scores(written, references, keeps_text=keep_text)
    assert told == pytest.approx(perfect)


def test_chinese_is_scored_by_character(score):
    results = rows({0: "一只白狗在草地上奔跑", 1: "三个孩子坐在海边看船"})
    references = rows({0: "一只黑狗在草地上奔跑。", 1: "两个孩子坐在海边看船"})
    assert score(results, references=references).json["metrics"]["BLEU1"] == pytest.approx(90)


@pytest.mark.parametrize(("caption", "bleu"), [("con bơ", 50), ("Con bo", 50), ("con bo", 100)])
def test_accents_count_if_the_captions_show_that_text_is_kept(score, caption, bleu):
    finished = score(rows({1: caption}), references=rows({1: "con bò"}))
    assert finished.json["metrics"]["BLEU1"] == pytest.approx(bleu)
    assert ("1 of 1" in finished.err) == (bleu == 100)


def test_a_missing_accent_counts_if_the_tokenizer_is_known_to_keep_text():
    scores = scoring.caption_scores({"1": "con bo"}, {"1": ["con bò"]}, keeps_text=True)
    assert scores["BLEU1"] == pytest.approx(50)


def test_one_image_has_no_cider(score):
    finished = score(rows({1: TEXTS[1]}), "--subset")
    assert finished.json["metrics"]["CIDEr"] is None and "CIDEr" in finished.err


@pytest.mark.parametrize(
    ("results", "said"),
    [
        ('[{"image_id": 1,\n "caption": ', "results.json line 2"),
        ([], "results.json"),
        ({"annotations": []}, "results.json"),
        ([{"image_id": 1, "caption": "a"}, {"id": 2}], "entry 2"),
        ([{"image_id": None, "caption": "a"}], "entry 1"),
        (rows({1: ["a"]}), "entry 1"),
        (rows({1: "a", "1": "b"}), "entry 2"),
        (rows({1: "a " * 10_000}), "20,000"),
        (rows({"a.jpg": "a"}), "a.jpg"),
    ],
)
def test_bad_results_are_explained(score, results, said):
    assert said in score(results).refusal


@pytest.mark.parametrize(
    ("references", "said"),
    [
        ({"images": []}, "references.json"),
        ({"annotations": [{"image_id": 1, "bbox": []}]}, "annotation 1"),
        ({"annotations": rows({1: "", 2: ".", 3: ""})}, "reference"),
    ],
)
def test_bad_references_are_explained(score, references, said):
    assert said in score(rows(TEXTS), references=references).refusal


@pytest.fixture
def spice_parts(tmp_path, monkeypatch):
    """An empty PATH and an empty folder for CoreNLP, whatever this machine has."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(get_stanford_models, "SPICEDIR", str(tmp_path))
    (tmp_path / "lib").mkdir()
    return tmp_path / "java", scoring.corenlp_jars()


def test_spice_says_what_is_missing(score, spice_parts):
    java, (code, models) = spice_parts
    said = score(rows(TEXTS), "--spice").refusal
    assert all(part in said for part in ("PATH", code.name, models.name))

    java.touch(0o755)
    code.touch()
    said = score(rows(TEXTS), "--spice").refusal
    assert [part in said for part in ("PATH", code.name, models.name)] == [0, 0, 1]


def test_a_java_that_fails_is_explained(score, spice_parts, tmp_path, monkeypatch):
    java, jars = spice_parts
    for folder in ("TEMP_DIR", "CACHE_DIR"):
        monkeypatch.setattr(f"pycocoevalcap.spice.spice.{folder}", str(tmp_path))
    java.write_text("#!/bin/sh\nexit 1\n")
    java.chmod(0o755)
    for jar in jars:
        jar.touch()
    finished = score(rows(TEXTS), "--spice")
    assert finished.status == 1
    assert "Java 8" in finished.err
    assert "Traceback" not in finished.err
