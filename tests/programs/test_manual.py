"""The manual's examples and the notebooks run, and the code keeps to the manual's architecture."""

import ast
import re

import pytest
from zoo import PUBLIC_MODULES, ROOT

import ipujax

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Each part may import those in earlier groups.
ORDER = [
    "_callers_mesh _checks _fusible _limits _paths _signals _weighted _hosts metrics",
    "schedules _marks _devices optim data",
    "_scan _precision launch",
    "_graph nn",
    "_rewrites _state models",
    "_executors _checkpoints",
    "_reports",
    "_layout",
    "_planning",
    "_running",
    "_fit _profiling",
    "_trainer",
    "callbacks",
    "__init__",
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_code_block_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "import torch" in page.read_text():
        pytest.importorskip("torch")
    namespace = {"__name__": "page"}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S):
        assert language == "python" or (language, page.name) == ("sh", "README.md")  # CI runs the README's commands
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
def test_notebook_has_saved_outputs_and_runs(path, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, 4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text()
    names = [name for module in PUBLIC_MODULES for name in module.__all__] + dir(ipujax.Trainer)
    assert [name for name in names if name[0] != "_" and not re.search(rf"[`.]{name}\b", reference)] == []


def test_imports_run_one_way_and_the_schedules_need_no_jax():
    level = {part: index for index, group in enumerate(ORDER) for part in group.split()}
    for path in (ROOT / "ipujax").rglob("*.py"):
        own = path.relative_to(ROOT / "ipujax").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for module in [node.module] if isinstance(node, ast.ImportFrom) else modules:
                package, part, *_ = [*module.split("."), own]
                assert "._src" not in module, path
                for executor in {"spmd", "mpmd"}.intersection(module.split(".")):
                    assert executor in path.parts or path.match("_executors/__init__.py"), path
                assert not (own == "schedules" and package == "jax"), path
                assert package != "ipujax" or part == own or level[part] < level[own], f"{path} imports {module}"


def test_the_architecture_lists_exactly_the_modules_of_each_package():
    sections = re.findall(r"^### (.*?)\n(.*?)(?=^##)", (ROOT / "docs/architecture.md").read_text(), re.M | re.S)
    folders = {title.strip("`/") if "`" in title else ".": text for title, text in sections if "Outside" not in title}
    for folder in (path.parent for path in (ROOT / "ipujax").rglob("__init__.py")):
        text = folders[folder.relative_to(ROOT / "ipujax").as_posix()]
        first_column = "".join(re.findall(r"^\|[^|]*", text, re.M)) or text
        modules = {path.name for path in folder.iterdir() if path.suffix in (".py", ".h", ".cc")} - {"__init__.py"}
        assert set(re.findall(r"`(\w+\.(?:py|h|cc))`", first_column)) == modules, folder
