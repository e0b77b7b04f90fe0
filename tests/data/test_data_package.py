import re
import subprocess
import sys
from pathlib import Path

import ipujax.data

FOLDER = Path(ipujax.data.__file__).parent


def test_it_needs_only_the_checks_and_starts_no_backend():
    # The parent package is an empty one here, so that its own imports do not count.
    program = f"""
import sys, types
sys.modules["ipujax"] = types.ModuleType("ipujax")
sys.modules["ipujax"].__path__ = [{str(FOLDER.parent)!r}]
import jax, numpy
from ipujax import data
list(data.Batches(numpy.arange(4), 2, shuffle=True))
assert {{name for name in sys.modules if name.startswith("ipujax.") and ".data" not in name}} == {{
    "ipujax._util", "ipujax._util.checks"
}}
assert "pooch" not in sys.modules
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
