"""The code keeps to the shape that docs/architecture.md describes."""

import ast
import re

import pytest
from zoo import ROOT

PACKAGE = ROOT / "ipujax"
# Within a folder, each part may import those in earlier groups. Parts that are not listed come last.
ORDER = {
    "": [
        "_util metrics",
        "schedules optim data launch",
        "_compiler",
        "nn",
        "_adapters",
        "_runtime",
        "_planning models",
        "_training",
        "callbacks",
    ],
    "_compiler": ["marks fusible gathering precision", "tracing", "stacks kernels", "traced", "program partitioning"],
}


def imports():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for module in [node.module] if isinstance(node, ast.ImportFrom) else modules:
                yield path.relative_to(PACKAGE).with_suffix("").parts, module.split(".")


@pytest.mark.parametrize("folder", ORDER)
def test_imports_run_one_way(folder):
    level = {part: index for index, group in enumerate(ORDER[folder]) for part in group.split()}
    prefix, last = ["ipujax", *folder.split()], len(ORDER[folder])
    for own, module in imports():
        own = ["ipujax", *own]
        if own[: len(prefix)] == module[: len(prefix)] == prefix and len(module) > len(prefix):
            importer, imported = own[len(prefix)], module[len(prefix)]
            assert importer == imported or level.get(imported, last) < level.get(importer, last), (own, module)


def test_no_private_module_of_jax_is_used_and_the_schedules_need_none():
    for own, module in imports():
        assert "_src" not in module, own
        assert not (own[0] == "schedules" and module[0] == "jax"), own


def test_only_one_module_knows_the_executors_and_only_one_package_the_kinds_of_model():
    for own, module in imports():
        for executor in {"spmd", "mpmd"}.intersection(module):
            assert executor in own or own == ("_runtime", "executors"), own
        assert own[0] == "_adapters" or module[-1] not in ("pytrees", "nnx_modules"), own
    for path in PACKAGE.glob("_[cprt]*/**/*.py"):
        text = path.read_text()
        assert not re.search(r"nnx\.(Module|State)\b|nnx\.(split|merge)\(", text), path
        assert path.name == "executors.py" or not re.search(r'[=!]= \(?"(spmd|mpmd)"', text), path


def test_no_two_classes_have_one_name():
    names = [name for path in PACKAGE.rglob("*.py") for name in re.findall(r"^class (\w+)", path.read_text(), re.M)]
    assert sorted(name for name in set(names) if names.count(name) > 1) == []


def test_the_tests_have_the_folders_of_the_source():
    def folders(root):
        return {path.parent.name.lstrip("_") for path in root.glob("*/*.py")}

    assert folders(ROOT / "tests") - folders(PACKAGE) == {"integration"}


def test_the_architecture_lists_exactly_the_modules_of_each_package():
    page = (ROOT / "docs/architecture.md").read_text()
    sections = dict(re.findall(r"^### `(.*?)/`\n(.*?)(?=^##)", page, re.M | re.S))
    for folder in (path.parent for path in PACKAGE.glob("*/**/__init__.py")):
        text = sections[folder.relative_to(PACKAGE).as_posix()]
        first_column = "".join(re.findall(r"^\|[^|]*", text, re.M)) or text
        modules = {path.name for path in folder.iterdir() if path.suffix in (".py", ".h", ".cc")} - {"__init__.py"}
        assert set(re.findall(r"`(\w+\.(?:py|h|cc))`", first_column)) == modules, folder
