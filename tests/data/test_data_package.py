import re
import subprocess
import sys
from pathlib import Path

import ipujax.data

FOLDER = Path(ipujax.data.__file__).parent


def test_it_stands_alone_and_starts_no_backend():
    # Imported under another name, so that the parent package's imports do not count.
    program = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("alone", {str(FOLDER / "__init__.py")!r})
data = sys.modules["alone"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(data)
import jax, numpy
list(data.Batches(numpy.arange(4), 2, shuffle=True))
assert not {{"ipujax", "pooch"}} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_manual_runs(tmp_path, monkeypatch, server):
    page = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    for block in blocks:
        exec(block, {})
    assert not server.requested
