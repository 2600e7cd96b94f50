"""Pictures, DOT, notebooks and the commands that export and explain."""

import csv
import io
import shutil
import subprocess
from itertools import combinations
from xml.etree import ElementTree

import duckdb
import pytest
from click.testing import CliRunner

import duckopt
from duckopt.cli import main
from duckopt.report.plot.shapes import Group
from random_trees import HOSTILE, random_learner

SVG = "{http://www.w3.org/2000/svg}"


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(f"{SVG}text")]


@pytest.fixture(scope="module")
def tree(penguins):
    return duckopt.OptimalTreeClassifier().fit(penguins, "species")


@pytest.fixture
def run(tree, tmp_path, monkeypatch, penguins_path):
    monkeypatch.chdir(tmp_path)
    tree.write_json("tree.json")
    shutil.copy(penguins_path, "penguins.csv")
    return lambda *arguments: CliRunner().invoke(main, arguments)


@pytest.mark.parametrize("is_linear", [False, True])
def test_no_two_cards_overlap_at_depth_six(is_linear):
    [inner] = random_learner(6, is_linear=is_linear).plot().shapes.shapes
    cards = [shape for shape in inner.shapes[2].shapes if isinstance(shape, Group)]
    assert len(cards) == 127 + 64
    for one, other in combinations(cards, 2):
        is_beside = one.x + one.width <= other.x or other.x + other.width <= one.x
        assert is_beside or one.y + one.height <= other.y or other.y + other.height <= one.y


def test_a_picture_can_stop_at_a_depth():
    shown = texts(random_learner(3).plot(max_depth=1).to_svg())
    assert [text for text in shown if "rows ·" in text] == ["20 rows · node 1", "20 rows · node 8"]
    assert "Splits below depth 1 are not shown." in shown


def test_names_stay_text_in_svg():
    table = {"a\x1b": [0, 0, 1, 1], "y": ["<b>", "<b>", "&amp;", "&amp;"]}
    picture = duckopt.OptimalTreeClassifier(max_depth=1, cp=0).fit(table, "y").plot()
    assert {"a\\x1b", "<b>", "&amp;"} <= set(texts(picture.to_svg()))


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_names_as_text(tmp_path):
    levels = ['a"b', "\\N", "&amp;", "<b>", "c\\"]
    tree = duckopt.OptimalTreeClassifier(max_depth=3, cp=0).fit({'x"': range(5), "y": levels}, "y")
    for learner in (random_learner(4), random_learner(2, is_linear=True), tree):
        learner.write_dot(tmp_path / "tree.dot")
        drawn = subprocess.run(["dot", "-Tsvg", tmp_path / "tree.dot"], capture_output=True)
        assert (drawn.returncode, drawn.stderr) == (0, b"")
    assert {'x"', *(f"{level} 100%" for level in levels)} <= set(texts(drawn.stdout))


def test_png_and_pdf_are_drawn_with_dollars_as_text(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    tree = duckopt.OptimalTreeRegressor(max_depth=1, cp=0).fit({"$\\x$": [0, 1], "y": [0, 1]}, "y")
    picture = tree.plot(tmp_path / "tree.png")
    pixels = image.imread(tmp_path / "tree.png")
    assert pixels.shape[1] == pytest.approx(2 * picture.shapes.width, abs=1)
    assert pixels[..., :3].min() < 0.3
    tree.plot(tmp_path / "tree.pdf")
    assert (tmp_path / "tree.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(duckopt.DuckoptError, match=r"\.svg, \.png or \.pdf"):
        tree.plot(tmp_path / "tree.jpg")


def test_a_notebook_shows_the_tree(tree):
    assert "Gentoo" in texts(tree._repr_mimebundle_()["image/svg+xml"])
    deep = texts(random_learner(7)._repr_mimebundle_()["image/svg+xml"])
    assert sum("rows ·" in text for text in deep) == 32
    assert list(duckopt.OptimalTreeClassifier()._repr_mimebundle_()) == ["text/plain"]


def test_curves_need_the_fit_that_has_them(tree, penguins):
    assert {"Tuning of cp", f"chosen: {tree.cp_:.3g}"} <= set(texts(tree.plot_tuning().to_svg()))
    boosted = duckopt.GradientBoostingRegressor(n_estimators=5).fit(penguins, "body_mass_g")
    assert {"Learning curve", "training"} <= set(texts(boosted.plot_learning().to_svg()))
    assert any(text.startswith("Tree 4 of 5") for text in texts(boosted.plot(tree=4).to_svg()))
    for draw, message in ((tree.plot_learning, "learning"), (boosted.plot_tuning, "tuning")):
        with pytest.raises(duckopt.DuckoptError, match=f"no {message} curve"):
            draw()


def test_exported_sql_runs_without_duckopt(run, tree, penguins):
    for flags, method in (((), tree.predict_table), (("--reasons",), tree.explain)):
        query = run("export", "tree.json", "--format", "sql", "--source", "birds", *flags).stdout
        with duckdb.connect() as con:
            con.register("birds", penguins)
            assert con.sql(query).to_arrow_table().to_pylist() == method(penguins).to_pylist()


def test_export_takes_the_format_from_the_name(run, tree, tmp_path):
    expected = {
        "t.txt": str(tree),
        "t.dot": tree.to_dot(),
        "t.svg": tree.plot().to_svg(),
        "t.html": tree.to_html(),
    }
    for name, text in expected.items():
        assert run("export", "tree.json", "-o", name).exit_code == 0
        assert (tmp_path / name).read_text(encoding="utf-8") == text + "\n"


def test_export_measures_a_holdout(run):
    held = ("--holdout", "penguins.csv")
    page = run("export", "tree.json", "--format", "html", "--title", HOSTILE, *held).stdout
    assert "Held-out rows" in page
    assert HOSTILE not in page
    assert "ROC curve" in texts(
        run("export", "tree.json", "--format=svg", "--chart=roc", *held).stdout
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--format", "png"), "needs a file"),
        (("--format", "svg", "--chart", "roc"), "pass --holdout"),
        (("--format", "dot", "--dialect", "postgres"), "--dialect does not apply"),
        (("--format", "svg", "--tree", "2"), "tree must be from 0 to 0"),
        (("-o", "tree.json"), "would replace the input"),
    ],
)
def test_export_names_what_is_wrong(run, arguments, message):
    result = run("export", "tree.json", *arguments)
    assert (result.exit_code, message in result.stderr) == (1, True)


def test_the_explain_command_prints_reasons(run, tree, penguins):
    wording = {feature.name: f"the {feature.name}" for feature in tree.model_.features}
    flags = [word for pair in wording.items() for word in ("--wording", *pair)]
    result = run("explain", "tree.json", "penguins.csv", "--n-reasons", "1", *flags)
    reasons = [row["reason_1"] for row in csv.DictReader(io.StringIO(result.stdout))]
    assert reasons == tree.explain(penguins, wording=wording)["reason_1"].to_pylist()
