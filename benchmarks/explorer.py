"""Time the explorer from a click until its panels are drawn, in JupyterLab and headless Chromium.

python benchmarks/explorer.py [--baseline CHECKOUT]

`CHECKOUT` is a directory that contains another version of the `circuits` package. Each version runs in its own kernel.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from jupyterlab_driver import open_notebook
from timing import print_hardware, print_header, print_row

ROOT = Path(__file__).resolve().parents[1]
# Reading `circuits.explore` imports the widget's modules, which is not part of the time to open it.
SETUP = 'model = circuits.load_model("gpt2"); task = circuits.tasks.ioi(model, 16); circuits.explore'
HEADS = ["a0.h1", "a11.h10", "a3.h0", "a5.h5", "a8.h6", "a9.h9"]
PROMPT_CLICK_COUNT = 4
CONTAINS_TEXT = "text => document.querySelector('.circuits-explorer')?.textContent.includes(text)"


def time_action(lab, action, text):
    """Return the seconds from `action()` until the widget contains `text`, and until all its panels are drawn."""
    start = time.perf_counter()
    action()
    lab.page.wait_for_function(CONTAINS_TEXT, arg=text, polling=10)
    answer_seconds = time.perf_counter() - start
    lab.wait_until_rendered(text, polling=10)
    return answer_seconds, time.perf_counter() - start


def time_checkout(checkout):
    """Return the result of `time_action` for each repeat of each action, with the package in `checkout`."""
    times = defaultdict(list)
    environment = {"PYTHONPATH": os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])}
    cells = [SETUP, "circuits.explore(model, task)"]
    with (
        tempfile.TemporaryDirectory() as directory,
        open_notebook(Path(directory), cells, environment, width=1366, height=900) as lab,
    ):
        assert Path(lab.execute_code("print(circuits.__file__)")).is_relative_to(checkout)

        def time_click(name, selector, text):
            script = "element => element.click()"
            click = partial(lab.page.eval_on_selector, f".circuits-explorer {selector}", script)
            times[name].append(time_action(lab, click, text))

        lab.run_cell(1)
        times["Opening"].append(time_action(lab, partial(lab.run_cell, 2), "on the text"))
        for rank in range(2, 2 + PROMPT_CLICK_COUNT):
            time_click("The next prompt", ".next", f"({rank} of 16")
        for head in HEADS:
            time_click("A click on a head", f'.cell[data-head="{head}"]', f"{head} on the text")
            size = len(lab.get_texts(".cell.member"))
            change = 1 if lab.get_texts(".toggle") == ["Switch on"] else -1
            for expected_size in (size + change, size):
                time_click("A switch", ".toggle", f"{expected_size} heads explain")
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=lambda path: Path(path).resolve())
    baseline = parser.parse_args().baseline
    print_hardware()
    checkouts = {"this checkout": ROOT} | ({"baseline": baseline} if baseline else {})
    times = {label: time_checkout(checkout) for label, checkout in checkouts.items()}
    print_header("GPT-2, 16 IOI pairs", "Version", "Answer, median (s)", "Slowest (s)", "With all details, median (s)")
    for action in times["this checkout"]:
        for label, action_times in times.items():
            answers, totals = zip(*action_times[action], strict=True)
            seconds = statistics.median(answers), max(answers), statistics.median(totals)
            print_row(action, label, *(f"{value:.2f}" for value in seconds))


if __name__ == "__main__":
    main()
