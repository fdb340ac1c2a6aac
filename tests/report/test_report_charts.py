import re
import subprocess
import sys
from itertools import pairwise
from xml.etree import ElementTree

import matplotlib
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeline.report.charts import HEIGHT, WIDTH, chart_svg
from pipeline.report.curves import MAX_FIGURES, MAX_POINTS, downsample_curve
from pipeline.report.document import MAX_LINES, Chart, Point


def draw(points, name="a", log_x=False):
    return chart_svg(Chart(name, "step", {name: points}, log_x), {name: "#123456"}, "chart")


def vertices(path):
    return [(float(x), float(y)) for x, y in re.findall(r"[ML] (\S+) (\S+)", path.get("d"))]


def drawn_lines(svg):
    return list(map(vertices, ElementTree.fromstring(svg).findall(".//g[@class='line']/path")))


def texts(svg):
    return {text.text: text for text in ElementTree.fromstring(svg).iter("text")}


def test_downsampling_keeps_the_shape_and_skips_missing_values():
    rows = [{"step": step, "loss": 2.0 * step if step % 7 else None} for step in range(10_000)]
    points = downsample_curve(rows, "loss")
    assert MAX_POINTS / 2 < len(points) <= MAX_POINTS
    assert [point.y for point in points] == pytest.approx([2 * point.x for point in points])
    assert points[0].x < 100 and points[-1].x > 9_900


def test_a_point_and_its_error_bar_lie_at_the_ticks_that_name_their_values():
    svg = draw([Point(10, 0), Point(100, 40, spread=20), Point(1000, 80)], log_x=True)
    (((left, _), (x, y), (right, _)),) = drawn_lines(svg)
    labels = texts(svg)
    assert x == pytest.approx((left + right) / 2, abs=0.1)
    assert float(labels["100"].get("x")) == pytest.approx(x, abs=0.1)
    (_, low), (_, high) = vertices(ElementTree.fromstring(svg).find(".//g[@class='bars']/path"))
    for label, position in {"40": y, "60": high}.items():
        assert float(labels[label].get("y")) == pytest.approx(position, abs=5)  # its baseline
    assert low - y == pytest.approx(y - high, abs=0.1)


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@settings(max_examples=25, deadline=None)
@example([(1, 0.0)], True)
@example([(0, -3.0)], False)
@example([(100, 2.0), (101, 2.0000002)], True)
@given(
    st.lists(
        st.tuples(st.integers(0, 10**7), st.floats(-(2.0**127), 2.0**127, width=32)), min_size=1
    ),
    st.booleans(),
)
def test_any_curve_fits_its_chart(values, log_x):
    svg = draw([Point(*value) for value in sorted(values)], log_x=log_x)
    (drawn,) = drawn_lines(svg)
    assert len(drawn) == len(values)
    assert all(0 <= x <= WIDTH and 0 <= y <= HEIGHT for x, y in drawn)
    assert all(a[0] <= b[0] for a, b in pairwise(drawn))
    y_labels = re.findall(r"text-anchor: end[^>]*>([^<]*)", svg)
    assert len(set(y_labels)) == len(y_labels) >= 2


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_name_in_any_script_is_neither_math_nor_markup():
    name = r'$\nonsense{$ </title><b x="1.23456"> & 模型 نموذج'
    root = ElementTree.fromstring(draw([Point(1, 1)], name))
    assert [title.text for title in root.iter("title")] == [name]
    assert root.get("aria-label") == f"{name} against step"


def test_the_users_matplotlib_settings_neither_matter_nor_change():
    points = [Point(1, 1), Point(2, 3)]
    expected = draw(points)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "svg.fonttype": "path"}):
        before = matplotlib.rcParams.copy()
        assert draw(points) == expected
        assert matplotlib.rcParams.copy() == before


def test_a_page_is_reproducible_and_its_charts_share_no_id(store):
    store.pretrain("ours", rows=[{"step": 1, "loss": 3.0, "val_loss": 3.0}])
    store.trial("s", "t", {"model.depth": 2}, rows=[{"step": 1, "loss": 3.0}])
    store.report()
    page = store.text("html")
    ids = re.findall(r' id="([^"]*)"', page)
    assert page.count("<svg") == 3 and len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()#(\w[\w-]*)', page)) <= set(ids)
    assert page.count("<style") == 1
    store.report()
    assert store.text("html") == page


def test_importing_the_command_does_not_import_matplotlib():
    script = "import sys, pipeline.report.command; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_long_runs_and_many_runs_leave_the_curves_small(store):
    def rows(count):
        return [{"step": step, "loss": 1 / step} for step in range(1, count + 1)]

    store.pretrain("long", rows=rows(10_000))
    for sweep in range(MAX_FIGURES + 2):
        for seed in range(MAX_LINES + 2):
            overrides = {"model.depth": 1 + (seed == 0), "train.seed": seed}
            store.trial(f"s{sweep}", f"s{sweep}-{seed}", overrides, rows=rows(200))
    store.report()
    page = store.text("html")
    lines = [line for svg in re.findall("<svg.*</svg>", page) for line in drawn_lines(svg)]
    assert len(lines) == 1 + (MAX_FIGURES - 1) * MAX_LINES
    assert max(len(line) for line in lines) <= MAX_POINTS
    assert page.count("<title>model.depth=2") == MAX_FIGURES - 1  # the variant with one seed
    assert "10 of 12 runs" in page and "for lack of room: Sweep s2, Sweep s1, Sweep s0" in page
    assert len(page) < 700_000
