"""A run's stored log and last error, through the commands."""

import logging
import os
import signal
import sys
import threading
import time
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from s3fs import S3FileSystem

from pipeline import api
from pipeline.config import Config
from pipeline.errors import PipelineError, UsageError
from pipeline.io.log_text import SecretFilter
from pipeline.io.storage import Location
from pipeline.runs import lease, log_files
from pipeline.runs.log_files import BoundedLines, read_lines
from pipeline.runs.run import Run
from pipeline.runtime import run_log
from pipeline.runtime.run_log import driver_log, worker_log
from tests.support.command import wait_until
from tests.support.proxy import proxy_for
from tests.support.runs import folder, last_checkpoint
from tests.support.sources import write_files

pytestmark = pytest.mark.usefixtures("untracked")

log = logging.getLogger("pipeline.test")

SECRET = "hunter2"
SMALL = (
    *("--recipe", "smoke", "--json", "model.backbone=timm:test_resnet", "data.image_size=32"),
    *("caption.previews=0", "train.steps=4", "train.checkpoint_every=2"),
)
TALKING = "model.objective=talking:Talking", f"model.options.api_key={SECRET}-key"
OBJECTIVE = """
import logging, os, warnings
from pipeline.errors import PipelineError
from pipeline.model.objectives.classification import TokenClassification

class Talking(TokenClassification):
    calls = 0

    def targets(self, examples, **more):
        if self.training:
            logging.getLogger("loading").warning("from process %d", os.getpid())
        return super().targets(examples, **more)

    def losses(self, features, targets):
        self.calls += 1
        if self.calls == 1:
            print("printed \\x1b[2J\\rover\\nwritten\\n", end="")
            warnings.warn("see https://me:hunter2@host.org/a?sig=hunter2")
        if self.calls == 4 and (kind := os.environ.get("TALKING_FAILS")):
            error = {"bug": KeyError, "known": PipelineError, "stop": KeyboardInterrupt}[kind]
            raise error(*[f"no luck with {self.options['api_key']}"] * (kind != "stop"))
        return super().losses(features, targets)
"""


@pytest.fixture
def talking(tmp_path, monkeypatch):
    write_files(tmp_path / "code", {"talking.py": OBJECTIVE})
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.delitem(sys.modules, "talking", raising=False)
    return "pretrain", *SMALL, *TALKING, "--name", "r"


def texts(run):
    return [line["text"] for line in read_lines(run)]


def contents(run):
    return {name: (run.location / name).read_bytes() for name in run.location.files()}


@pytest.mark.filterwarnings("always:see https")
def test_a_run_keeps_its_log_and_last_error_across_starts(virtex, talking, monkeypatch):
    run, command = folder(virtex, "r"), (*talking, "--local")
    monkeypatch.setenv("TALKING_FAILS", "bug")
    assert virtex(*command, "data.loader_workers=1").status == 1
    failed = virtex("logs", "r", "--json").json
    assert failed["error"]["reason"] == "KeyError: 'no luck with (hidden)'"
    (listed,) = virtex("status", "--json").json["runs"]
    assert (listed["status"], listed["error"]) == ("failed", failed["error"]["reason"])
    assert "talking.py" in failed["error"]["message"]
    printed = virtex("logs", "r").out
    assert "rank 0  printed \\x1b[2J\\rover\n    written\n" in printed
    assert "rank 0  Warning: UserWarning: see https://host.org/a " in printed
    assert "Warning: loading: from process" in printed
    assert f"from process {os.getpid()}\n" not in printed  # it was a loader's
    assert printed.endswith("The run has failed: KeyError: 'no luck with (hidden)'\n")
    assert not [name for name, content in contents(run).items() if SECRET.encode() in content]

    before = contents(run)
    assert virtex(*command, "optim.lr=0.5").refusal
    assert "train.steps" in virtex(*command, "train.steps=9").refusal
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    with lease.lease(run.location, "it"):
        assert str(os.getpid()) in virtex(*command).refusal
    assert contents(run) == before

    monkeypatch.setenv("TALKING_FAILS", "stop")
    run.checkpoints.delete_folder()
    assert virtex(*command).status == 1
    assert virtex("status", "--json").json["runs"][0]["status"] == "unfinished"
    assert not run.failure() and texts(run)[-1] == "Interrupted."

    monkeypatch.delenv("TALKING_FAILS")
    assert virtex(*command).json["step"] == 4
    done = virtex("logs", "r", "--json").json
    assert not done["error"] and done["lines"][: failed["stored"]] == failed["lines"]
    assert "Resuming from the checkpoint at step 2." in texts(run)
    (last,) = api.logs("r", tail=1, storage=virtex.storage)["lines"]
    assert last["source"] == "driver" and last["text"].startswith("Finished at step 4: loss ")
    chosen = api.logs("r", rank=0, warnings=True, storage=virtex.storage)["lines"]
    assert {(line["source"], line["level"]) for line in chosen} == {("rank 0", "warning")}

    run.logs.delete_folder()  # as a release that kept no log left it
    assert virtex("logs", "r", "--json").json["lines"] == [] and virtex("logs", "r").out
    assert '"r"' in virtex("logs", "rr").refusal


def test_a_sweep_and_its_trials_keep_their_own_logs(virtex, tmp_path):
    (file := tmp_path / "sweep.yaml").write_text("grid: {optim.lr: [1.0e+30, 0.001]}")
    swept = virtex("sweep", file, *SMALL, "--local", "--name", "s", "study.tasks=[]")
    bad, good = (folder(virtex, each.name) for each in sorted(virtex.storage.glob("runs/s-*")))
    assert swept.status == 1 and folder(virtex, "s").failure().reason == "1 of 2 trials failed."
    assert "diverged" in bad.failure().reason and "checkpoint" not in bad.failure().message
    assert not good.failure() and f"Running {good.name} on 1 CPU worker." in texts(good)
    assert not [text for text in texts(good) if bad.name in text]
    assert not [text for text in texts(bad) + texts(folder(virtex, "s")) if good.name in text]


def test_only_a_real_failure_before_the_record_leaves_a_trace(run):
    with pytest.raises(UsageError), driver_log(run, Config()):
        log.warning("about to refuse")
        raise UsageError("a mistake")
    assert not run.location.files()
    with pytest.raises(PipelineError), driver_log(run, Config()):
        raise PipelineError("The tokenizer ran out of memory.")
    (listed,) = api.status(storage=run.storage.path)["runs"]
    assert (listed["name"], listed["status"]) == (run.name, "failed")
    assert api.logs(run.name, storage=run.storage.path)["error"]["reason"].startswith("The tok")


def test_the_users_logging_level_and_other_threads_do_not_change_the_log(run, monkeypatch):
    ours, shown = logging.getLogger("pipeline"), []
    monkeypatch.setattr(ours, "handlers", [handler := logging.Handler()])
    handler.emit = lambda record: shown.append(record.getMessage())
    level = ours.level
    ours.setLevel(logging.WARNING)
    with driver_log(run, Config()) as own:
        own.begin_start()
        log.info("detail")
        (other := threading.Thread(target=log.warning, args=("other work",))).start()
        other.join()
    assert ours.level == logging.WARNING
    ours.setLevel(level)
    assert shown == ["other work"] and texts(run)[1:] == ["detail"]


def test_a_storage_that_fails_or_hangs_does_not_stop_the_run(run, monkeypatch):
    run.logs.write_bytes(b"a file in the folder's place")
    with driver_log(run, Config()) as own:
        own.begin_start()
        log.warning("during the fault")
        own.store_now()
        run.logs.delete()
    assert "during the fault" in texts(run)

    released = threading.Event()
    monkeypatch.setattr(run_log, "_write_once", lambda *_: released.wait())
    monkeypatch.setattr(run_log, "LAST_WRITE_SECONDS", 0.1)
    with worker_log(run, Config(), 1, 0, 1):
        log.warning("never stored")
    released.set()
    assert "never stored" not in texts(run)


def test_many_starts_stay_within_the_limit_and_keep_the_first_and_the_last(run, monkeypatch):
    monkeypatch.setattr(log_files, "FILE_BYTES", 4000)
    monkeypatch.setattr(log_files, "EARLIER_STARTS_BYTES", 12_000)
    with driver_log(run, Config()) as own:
        for start in range(12):
            own.begin_start()
            for number in range(300):
                own.add(logging.WARNING if number == 150 else logging.INFO, f"{start}.{number}")
            own.store_now()
    assert sum(run.logs.files().values()) <= 16_000
    assert {"0.0", "11.1", "11.150", "11.299"} <= set(texts(run)) and "5.299" not in texts(run)
    assert any("dropped" in text for text in texts(run))


@settings(max_examples=25)
@given(st.integers(2, 10**5), st.lists(st.tuples(st.booleans(), st.text(), st.integers(1, 300))))
def test_any_number_of_ranks_and_lines_stays_within_the_limit(workers, added):
    limit = log_files.bytes_allowed(1, workers)
    lines = BoundedLines(limit)
    for is_warning, text, times in added:
        lines.add(time.time(), "warning" if is_warning else "info", text * times)
    assert (workers - 1) * len(lines.to_bytes()) <= log_files.OTHER_RANKS_BYTES
    assert lines.to_bytes() or limit < 300


def test_damaged_and_later_files_are_reported(run):
    file = log_files.log_file(run, 1000, 3)
    file.write_bytes(b'{"format_version": 1}\n{"time": 1, "level": "info", "text": "a"}\n{"ti')
    run.failure_file.write_bytes(b"[]")
    assert texts(run)[0] == "a" and "damaged" in texts(run)[1] + run.failure().reason
    file.write_bytes(b'{"format_version": 2}\n')
    with pytest.raises(UsageError, match="version 2"):
        read_lines(run)


@pytest.mark.parametrize(
    "text",
    [
        "GET /bucket/a?X-Amz-Signature=unknown-value failed",
        "{'Authorization': 'Bearer unknown-value'} Authorization: Basic unknown-value",
        "connect(password='unknown-value and more')",
        "the key from-the-environment was refused",
        "login me with in/a@url or in%2Fa%40url",
        "the signature of-the-recipe has expired",
    ],
)
def test_secrets_outside_a_url_are_removed_too(text, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "from-the-environment")
    urls = ["sftp://me:in%2Fa%40url@host.org/a", "https://host.org/a?sig=of-the-recipe"]
    cleaned = SecretFilter({"urls": urls})(text)
    assert not any(s in cleaned for s in ("unknown-v", "and more", "from-the", "url", "of-the"))
    plain = "data.max_tokens=30; the tokenizer: bpe. Did you mean this? x=1"
    assert SecretFilter({"urls": urls})(plain) == plain


@pytest.mark.cluster
def test_lines_reach_s3_once_an_outage_ends(bucket, monkeypatch):
    with proxy_for(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        S3FileSystem.clear_instance_cache()
        run = Run(Location.parse(f"{bucket}/{uuid.uuid4().hex}"), "r")
        proxy.fail("down", only=lambda method, path: method == "PUT")
        with pytest.raises(PipelineError), driver_log(run, Config()) as own:
            own.begin_start()
            log.warning("during the outage")
            wait_until(lambda: proxy.injected)
            proxy.recover()
            raise PipelineError("the end")
        assert texts(run)[1:] == ["during the outage", "the end"]
        assert run.failure().reason == "the end"
    S3FileSystem.clear_instance_cache()


@pytest.mark.slow
@pytest.mark.cluster
def test_two_ray_workers_keep_their_lines_through_a_kill(on_cluster):
    run = folder(on_cluster, "r")
    endless = "train.steps=100000", "train.checkpoint_every=10", "cluster.workers=2"
    started = on_cluster.start("pretrain", *SMALL, *endless, "--name", "r")

    def process_ids():
        return [int(t.split()[6]) for t in texts(run) if t.startswith("Rank 1 of 2 is process")]

    started.until(lambda: time.sleep(0.5) or (last_checkpoint(run) and process_ids()))
    os.kill(process_ids()[0], signal.SIGKILL)
    started.until(lambda: time.sleep(0.5) or any("Resuming from" in t for t in texts(run)))
    started.process.send_signal(signal.SIGTERM)
    assert "Interrupted" in started.finish().err
    lines = on_cluster("logs", "r", "--json").json["lines"]
    story = [(line["source"], line["text"][:8]) for line in lines]
    killed, restarted = story.index(("rank 1", "Rank 1 o")), story.index(("driver", "A worker"))
    assert killed < restarted < story.index(("rank 0", "Resuming"))
    assert len(set(process_ids())) == 2 and not run.failure()
