"""Several notebooks in one page of JupyterLab."""

import itertools
import json
import os
import sys
from pathlib import Path

import nbformat
import pytest

INSTALLED = Path(sys.prefix, "share/jupyter/labextensions/tenzr-lab-jupyterlab/package.json")
PANEL = "jupyterapp.shell.currentWidget"
KERNEL = f"{PANEL}?.sessionContext?.session?.kernel"
CELL = f"{PANEL}.content.activeCell"


def prepare(folder):
    if not INSTALLED.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run `pip install ./extensions/jupyterlab` first")
    spec = folder / "jupyter_data_dir/kernels/echo/kernel.json"
    spec.parent.mkdir(parents=True)
    argv = [sys.executable, str(Path(__file__).with_name("echo_kernel.py")), "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": argv, "display_name": "Echo", "language": "echo"}))


class Driver:
    def __init__(self, lab):
        self.lab, self.page, self.command = lab, lab.page, lab.command
        self.item, self.sidebar = self.page.locator(".tz-lab-status"), self.page.locator(".tz-lab-sidebar")
        self.errors = []
        self._numbers = itertools.count()
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        lab.open("first", [""])

    def open(self, *cells, kernel="python3", language="python"):
        """Open a new notebook beside the others, and return its path."""
        path = f"notebook{next(self._numbers)}.ipynb"
        cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells or [""]]
        spec = {"kernelspec": {"name": kernel, "display_name": kernel, "language": language}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=spec), self.lab.folder / path)
        self.switch(path)
        self.wait_until_idle()
        return path

    def switch(self, path):
        self.command("docmanager:open", path=path)
        self.page.wait_for_function(f"path => {PANEL}?.context?.path === path", arg=path)

    def wait_until_idle(self):
        self.page.wait_for_function(f"{KERNEL}?.status === 'idle'")

    def execute(self, code):
        """What `code` prints, run as from a cell of the current notebook."""
        reply, printed = self.page.evaluate(
            f"""async code => {{
                const future = {KERNEL}.requestExecute({{ code }});
                let printed = '';
                future.onIOPub = message => {{ printed += message.content.text ?? '' }};
                return [(await future.done).content, printed];
            }}""",
            code,
        )
        assert reply["status"] == "ok", reply
        return printed.strip()

    def start_all_cells(self):
        self.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")

    def source(self):
        return self.page.evaluate(f"{CELL}.model.sharedModel.getSource()")

    def set_source(self, source):
        self.page.evaluate(f"source => {CELL}.model.sharedModel.setSource(source)", source)

    def log(self):
        return (self.lab.folder / "server.log").read_text()
