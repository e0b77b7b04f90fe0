"""Every public name has an example in its docstring, and the example gives what it says."""

import doctest
import inspect

import pytest
from zoo import PUBLIC_MODULES

import ipujax
from ipujax.data._fashion_mnist import DEBIAN_FOLDER

PUBLIC = {name: getattr(module, name) for module in PUBLIC_MODULES for name in module.__all__}
PUBLIC = {name: value for name, value in PUBLIC.items() if not inspect.ismodule(value)}
METHODS = inspect.getmembers(ipujax.Trainer, inspect.isfunction)
PUBLIC |= {f"Trainer.{name}": method for name, method in METHODS if not name.startswith("_")}
PUBLIC |= {"Trainer.hyperparameters": ipujax.Trainer.hyperparameters, "Layout.timeline": ipujax.Layout.timeline}


def run_examples(documented, names):
    test = doctest.DocTestParser().get_doctest(documented.__doc__, names, repr(documented), None, 0)
    report = []
    assert not doctest.DocTestRunner().run(test, out=report.append, clear_globs=False).failed, "".join(report)
    return test.globs


def test_every_public_name_has_an_example():
    assert [name for name, value in PUBLIC.items() if ">>>" not in value.__doc__] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_example(name, tmp_path, monkeypatch):
    if name == "fashion_mnist" and not DEBIAN_FOLDER.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    monkeypatch.chdir(tmp_path)
    run_examples(PUBLIC[name], run_examples(ipujax, {"__name__": "example"}))
