"""The HTML page, in headless Chromium."""

import math
import shutil

import pytest

import duckopt
from random_trees import FEATURES, HOSTILE, LEVELS, random_learner, random_rows

playwright = pytest.importorskip("playwright.sync_api", reason="needs duckopt[browser]")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Text that runs out of the card that it stands in.
_SPILLED = """[...document.querySelectorAll("#cards > g text")].filter((text) => {
    const card = text.closest("#cards > g").firstChild.getBoundingClientRect();
    const own = text.getBoundingClientRect();
    return own.right > card.right || own.left < card.left || own.bottom > card.bottom;
}).map((text) => text.textContent)"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        opened = driver.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
        yield opened
        opened.close()


@pytest.fixture
def show(browser, tmp_path):
    """Open a learner's page. It must raise no error and ask for nothing else."""
    page, faults, path = browser.new_page(), [], tmp_path / "page.html"
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))

    def open_page(learner, *arguments, **options):
        learner.write_html(path, *arguments, **options)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert faults == []


def test_a_node_collapses_and_opens_again(show):
    page = show(random_learner(3))
    toggle, results = page.locator('.test[data-node="1"] .toggle'), page.locator("#cards .result")
    assert results.count() == 8
    toggle.click()
    assert (results.count(), "node 1" in results.first.text_content()) == (5, True)
    toggle.click()
    assert results.count() == 8
    page.click("#fewer")
    assert results.count() == 4
    page.locator('.test[data-node="1"]').press(" ")
    assert results.count() == 3


def test_the_picture_zooms_and_a_node_shows_its_counts_and_rule(show, penguins):
    tree = duckopt.OptimalTreeClassifier(max_depth=2, cp=0).fit(penguins, "species")
    page, leaf = show(tree), tree.nodes()[2]
    width = page.locator("#picture").bounding_box()["width"]
    page.click("#zoom-in")
    assert page.locator("#picture").bounding_box()["width"] == pytest.approx(1.25 * width, abs=1)
    page.click('.result[data-node="2"]')
    panel = page.inner_text("#node")
    assert all(
        part in panel for part in ("Leaf 2", f"{leaf.n_rows} (", leaf.rule.split()[0].strip("("))
    )
    page.click("#copy")
    assert page.inner_text("#copy") == "Copied"
    assert page.text_content("#query") == tree.to_sql("source")


def answer(question, feature, value):
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    if feature.scale != "numeric":
        known = [*feature.levels, "unseen", None]
        question.locator("select").select_option(str(known.index(value)))
    elif is_missing:
        question.locator("[type=checkbox]").check(force=True)
    else:
        is_time = feature.type in ("date", "timestamp")
        text = (
            value.isoformat() if is_time else f"{value:.7g}" if feature.type == "float32" else value
        )
        question.locator("input").first.fill(str(text))


def test_the_questionnaire_reaches_the_leaf_that_apply_gives(show):
    learner, rows = random_learner(5, seed=1), random_rows(12)
    page = show(learner)
    for row, leaf in zip(rows.to_pylist(), learner.apply(rows), strict=True):
        page.dispatch_event("#restart", "click")
        while not page.get_attribute("#outcome", "data-leaf"):
            feature = FEATURES[int(page.locator(".question").last.get_attribute("data-feature"))]
            question = page.locator(f'[data-feature="{FEATURES.index(feature)}"]')
            answer(question, feature, row[feature.name])
        assert f"leaf {leaf}" in page.text_content("#outcome")
        assert page.get_attribute(".result.chosen", "data-node") == str(leaf)


@pytest.mark.parametrize("seed", range(3))
def test_the_script_routes_many_rows_as_apply_does(show, seed):
    learner, rows = random_learner(6, seed), random_rows(500, seed)
    cases = [
        [
            None
            if value is None or value != value
            else value
            if f.levels and f.scale != "numeric"
            else value.isoformat()
            if f.type in ("date", "timestamp")
            else repr(value)
            for f, value in zip(FEATURES, row.values(), strict=True)
        ]
        for row in rows.to_pylist()
    ]
    script = """(cases) => cases.map((row) => walk(new Map(row.map((value, at) => [at,
        value === null || features[at].isListed ? value : parseAnswer(features[at], value)
    ]))).path.at(-1))"""
    assert show(learner).evaluate(script, cases) == learner.apply(rows).tolist()


def test_hostile_names_stay_text(show):
    page = show(random_learner(6), title=HOSTILE)
    page.locator("#rules a").last.click()
    assert page.title() == page.inner_text("h1") == HOSTILE
    assert page.locator("img, b").count() == 0
    assert page.locator("script").count() == 2
    rules = page.text_content("#rules")
    assert all(text in rules for text in ("debt, %", 'a"b', "âge", HOSTILE))
    assert sum(repr(level) in rules for level in LEVELS) >= 6
    assert page.evaluate(_SPILLED) == []


def test_a_deep_tree_is_printed_at_full_size_with_every_card(show):
    page = show(random_learner(6))
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    boxes = page.evaluate("[...sheets.children].map((svg) => svg.getAttribute('viewBox'))")
    sizes = [[float(side) for side in box.split()[2:]] for box in boxes]
    assert len(sizes) > 1
    assert all(width <= 720 and height <= 820 for width, height in sizes)
    assert page.text_content("#sheets").count("rows · leaf") == 64


@pytest.mark.parametrize(
    ("name", "targets", "expected"),
    [
        ("OptimalTreeClassifier", ["sex"], "ROC curve"),
        ("OptimalTreeRegressor", ["body_mass_g"], "held-out body_mass_g"),
        ("OptimalTreeMultiClassifier", [["species", "sex"]], "held-out P(male)"),
        ("OptimalTreeSurvivalLearner", ["is_late", "bill_length_mm"], "held-out hazard"),
        ("OptimalTreePrescriptionMinimizer", ["sex", "body_mass_g"], "if female"),
        ("OptimalTreePolicyMaximizer", [["bill_length_mm", "bill_depth_mm"]], "held-out outcome"),
        ("DecisionTreeRegressor", ["body_mass_g"], "rmse"),
        ("RandomForestClassifier", ["species"], "Tree 0 of 3"),
        ("GradientBoostingClassifier", ["sex"], "Learning curve"),
    ],
)
def test_every_learner_has_a_page(show, penguins, name, targets, expected):
    rows = penguins.drop_null()
    rows = rows.append_column("is_late", [rows["year"].to_numpy() > 2007])
    more = {"cp": 0} if "Optimal" in name else {} if "Tree" in name else {"n_estimators": 3}
    page = show(getattr(duckopt, name)(max_depth=2, **more).fit(rows, *targets), rows)
    assert expected in page.inner_text("body")
    assert page.locator("#cards .result").count() == page.locator("#rules tbody tr").count() > 0
    assert page.evaluate(_SPILLED) == []
