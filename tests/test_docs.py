"""Every example and every code block of the docs runs."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import duckopt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sql|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_code_blocks_run_in_order(page):
    names = {}
    with duckopt.connect() as con:
        for language, code in BLOCK.findall(page.read_text()):
            if language == "python":
                exec(compile(code, page.name, "exec"), names)
            elif language == "sql":
                for statement in con.extract_statements(code):
                    con.execute(statement.query).fetchall()
            # The blocks that install duckopt are what `.ci/run` itself runs.
            elif "pip install" not in code:
                done = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
                assert done.returncode == 0, done.stderr


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_the_examples_run(name, capsys):
    runpy.run_path(f"examples/{name}", run_name="__main__")
    assert "leaves" in capsys.readouterr().out


def test_the_parameter_reference_is_that_of_the_code():
    writer = runpy.run_path(str(ROOT / "docs" / "write_parameters.py"))
    assert writer["PAGE"].read_text(encoding="utf-8") == writer["page"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
