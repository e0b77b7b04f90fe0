"""The manual's examples and the notebooks run, and its links lead somewhere."""

import re

import pytest
from zoo import PUBLIC_MODULES, ROOT

import ipujax

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BRIEFLY = {"7_pretrained_classifier.ipynb": "UPDATES, TOKENS, HELD_OUT = 2, 16, 16"}


def extras_of(page):
    return set(re.findall(r"^(?:import|from) (torch|haiku|keras|peft|transformers)\b", page.read_text(), re.M))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.promotes] * bool({"haiku", "keras"} & extras_of(page))) for page in PAGES],
    ids=lambda page: page.name,
)
def test_every_code_block_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for library in extras_of(page):
        pytest.importorskip(library)
    namespace = {"__name__": "page"}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S):
        assert language in ("python", "text") or (language, page.name) == ("sh", "README.md")  # CI runs those
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
def test_notebook_has_saved_outputs_and_runs(path, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, 4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", []):
            cell.source = BRIEFLY[path.name]
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchors_of(target).count(anchor) == 1, f"{page.name}: {path}#{anchor}"


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text()
    names = [name for module in PUBLIC_MODULES for name in module.__all__] + dir(ipujax.Trainer)
    assert [name for name in names if name[0] != "_" and not re.search(rf"[`.]{name}\b", reference)] == []
