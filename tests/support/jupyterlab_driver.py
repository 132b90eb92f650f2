"""Start JupyterLab on the loopback interface, and drive it in headless Chromium for widget tests and benchmarks."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
from playwright.sync_api import TimeoutError as PageTimeout
from playwright.sync_api import sync_playwright

CLICK_MILLISECONDS = 100  # the time for which a click holds the button
# The announcements cover part of the page, and the other two extensions only slow down the start.
DISABLED_EXTENSIONS = ["apputils-extension:announcements", "debugger-extension", "extensionmanager-extension"]
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def find_chromium():
    """Return the path of a Chromium executable on PATH, or None."""
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def open_browser_page(width=1280, height=1900):
    """Yield a Playwright page with a viewport of `width` by `height` pixels."""
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(120_000)  # a large report can exceed the default 30 s timeout under load
        yield page
        browser.close()


@contextmanager
def open_notebook(directory, cells, environment=None, **viewport_size):
    """Open a notebook in `directory`, and yield its driver. Cell 0 imports circuits, and `cells` start at index 1.

    `environment` holds additional environment variables for the server and its kernel.
    """
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(
            cells=list(map(nbformat.v4.new_code_cell, ["import circuits", *cells])), metadata=kernel
        ),
        directory / "a.ipynb",
    )
    directory_variables = {
        f"{name}_DIR": str(directory / name)
        for name in ("JUPYTER_RUNTIME", "JUPYTER_CONFIG", "JUPYTERLAB_SETTINGS", "JUPYTERLAB_WORKSPACES")
    }
    page_config = directory / "JUPYTER_CONFIG" / "labconfig" / "page_config.json"
    page_config.parent.mkdir(parents=True)
    disabled_extensions = {f"@jupyterlab/{name}": True for name in DISABLED_EXTENSIONS}
    page_config.write_text(json.dumps({"disabledExtensions": disabled_extensions}))
    token = secrets.token_hex(16)
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    flags += [f"--IdentityProvider.token={token}", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    flags += [
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LanguageServerManager.autodetect=False",
    ]
    with (directory / "lab.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *flags],
            cwd=directory,
            env=os.environ | directory_variables | (environment or {}),
            stdout=log,
            stderr=log,
        )
    try:
        with open_browser_page(**viewport_size) as page:
            page.set_default_timeout(180_000)
            page.goto(f"http://127.0.0.1:{_wait_for_port(directory, server)}/lab/tree/a.ipynb?token={token}")
            lab = JupyterLabDriver(page)
            lab.wait_for_kernel()
            lab.run_cell(0)
            yield lab
    finally:
        server.terminate()
        server.wait()


def _wait_for_port(directory, server):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        for path in directory.glob("JUPYTER_RUNTIME/jpserver-*.json"):
            if path.read_text().endswith("}"):
                return json.loads(path.read_text())["port"]
        time.sleep(0.1)
    raise RuntimeError((directory / "lab.log").read_text())


class JupyterLabDriver:
    """Controls the notebook that is open in the Playwright `page`."""

    def __init__(self, page):
        self.page = page

    def run_cell(self, index):
        """Run the cell at `index` to completion, and return its stdout."""
        script = """async index => {
            const notebook = jupyterapp.shell.currentWidget.content;
            notebook.activeCellIndex = index;
            const cell = notebook.activeCell;
            cell.model.executionCount = null;
            // JupyterLab drops the command while it is still setting up the kernel.
            while (cell.model.executionCount === null) {
                await jupyterapp.commands.execute('notebook:run-cell');
                await new Promise(resolve => setTimeout(resolve, 50));
            }
            return cell.model.outputs.toJSON();
        }"""
        outputs = self.page.evaluate(script, index)
        assert not [output for output in outputs if output["output_type"] == "error"], outputs
        return "".join("".join(output["text"]) for output in outputs if output.get("name") == "stdout")

    def execute_code(self, code):
        """Run `code` in the kernel without changing the cells, focus or scroll position. Return its stdout."""
        script = """async code => {
            const future = jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({ code });
            let stdout = "";
            future.onIOPub = ({ content }) => { if (content.name === "stdout") stdout += content.text };
            return [(await future.done).content, stdout];
        }"""
        reply, stdout = self.page.evaluate(script, code)
        assert reply["status"] == "ok", reply
        return stdout.strip()

    def get_cell_sources(self):
        return self.page.evaluate(
            "[...jupyterapp.shell.currentWidget.model.cells].map(cell => cell.sharedModel.getSource())"
        )

    def wait_until_rendered(self, text="", polling=25):
        """Wait until the widget is in the ready state and contains `text`. `polling` is in milliseconds."""
        script = "text => document.querySelector('.circuits-explorer[data-state=ready]')?.textContent.includes(text)"
        try:
            self.page.wait_for_function(script, arg=text, polling=polling, timeout=60_000)
        except PageTimeout:
            raise AssertionError(self.page.inner_text(".jp-Notebook")[:3000]) from None

    def click_element(self, selector, **settings):
        """Click the widget's first match of `selector`, and hold the button. `settings` are passed to Playwright."""
        self.page.locator(f".circuits-explorer {selector}").first.click(delay=CLICK_MILLISECONDS, **settings)

    def click_head(self, head, **settings):
        """Click `head` in the first model's heatmap."""
        self.click_element(f'.cell[data-head="{head}"]', **settings)

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def set_theme(self, name):
        """Select the JupyterLab theme `name`, and wait until it is applied."""
        self.page.evaluate("theme => jupyterapp.commands.execute('apputils:change-theme', { theme })", name)
        script = "name => document.body.dataset.jpThemeName === name && !document.querySelector('#jupyterlab-splash')"
        self.page.wait_for_function(script, arg=name)

    def get_texts(self, selector):
        return self.page.locator(f".circuits-explorer {selector}").all_text_contents()

    def start_command(self, name):
        """Start the JupyterLab command `name` without waiting for it to complete."""
        self.page.evaluate("name => { jupyterapp.commands.execute(name) }", name)

    def start_cell(self, index):
        self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        self.start_command("notebook:run-cell")

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
        )
