"""Test the widget in JupyterLab, with keyboard and mouse events from headless Chromium."""

import jupyterlab_driver
import pytest
from repository_paths import SUPPORT_DIRECTORY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.browser,
    pytest.mark.skipif(jupyterlab_driver.find_chromium() is None, reason="requires Chromium"),
]

MARKUP = "<script>alert(1)</script> <b> $x$"
HEBREW_WORDS = ["שלום", "עולם"]
ARABIC_WORDS = ["مرحبا", "بالعالم"]
SETUP = f"""
import sys; sys.path.insert(0, {str(SUPPORT_DIRECTORY)!r})
import os, time, circuits, planted, tiny, transformers
from circuits.models.bridges import build_bridge
model = tiny.attach_word_tokenizer(planted.build_model(), ["a", *{MARKUP!r}.split(), "b", "c", "d", "e"], bos=None)
pairs = [circuits.PromptPair(x + " " + {MARKUP!r}, y + " " + {MARKUP!r}, x, y) for x, y in ("ab", "cd", "ea", "bd")]
task = circuits.Task(pairs)
config = transformers.GPT2Config(vocab_size=9, n_embd=32, n_head=32, n_layer=2, n_inner=4, n_positions=8)
wide_model = build_bridge(tiny.randomise_weights(transformers.GPT2LMHeadModel(config), 0), "wide")
tiny.attach_word_tokenizer(wide_model, ["<s>", "a", "b", "c", "english", *{HEBREW_WORDS + ARABIC_WORDS!r}])
wide_task = circuits.Task([circuits.PromptPair("a b c", "b b c", "a", "b")])"""
CELLS = [
    SETUP,
    "explorer = circuits.explore(*arguments); explorer",
    "print(*explorer.circuit)",
    # The lock makes edits queue behind the cell, as they do in a kernel without subshells.
    "with explorer._lock:\n    print('lock', 'held', flush=True)\n"
    "    while not os.path.exists('release'): time.sleep(0.05)\n"
    "os.remove('release')",
]
SETUP_CELL, EXPLORE_CELL, PRINT_CELL, BUSY_CELL = range(1, 5)


@pytest.fixture(scope="module")
def notebook_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def shared_lab(notebook_directory):
    with jupyterlab_driver.open_notebook(notebook_directory, CELLS) as lab:
        yield lab


@pytest.fixture
def empty_lab(shared_lab):
    """A driver whose kernel has the models. Teardown fails on a dialog, a script error or a changed cell source."""
    problems = []

    def record_dialog(dialog):
        if dialog.type != "beforeunload":  # JupyterLab's prompt about unsaved changes
            problems.append(dialog.message)
        dialog.accept()  # an open dialog blocks the page

    def record_error(error):
        if "blob:" in (error.stack or ""):  # anywidget loads the widget's module from a blob URL
            problems.append(error.stack)

    shared_lab.wait_for_kernel()
    if shared_lab.execute_code("print('task' in globals())") == "False":  # a test may have restarted the kernel
        shared_lab.run_cell(SETUP_CELL)
    shared_lab.page.on("dialog", record_dialog)
    shared_lab.page.on("pageerror", record_error)
    yield shared_lab
    shared_lab.page.remove_listener("dialog", record_dialog)
    shared_lab.page.remove_listener("pageerror", record_error)
    assert not problems and shared_lab.get_cell_sources()[1:] == CELLS


@pytest.fixture
def lab(empty_lab):
    """A driver with a new explorer of the planted circuit."""
    open_explorer(empty_lab, "model, task, planted.HEADS")
    return empty_lab


def open_explorer(lab, arguments):
    """Display `circuits.explore(arguments)`. Running the cell removes the previous widget."""
    lab.execute_code(f"arguments = {arguments}")
    lab.run_cell(EXPLORE_CELL)
    lab.wait_until_rendered()


def measure_texts(lab):
    return lab.page.locator(".circuits-explorer").evaluate((SUPPORT_DIRECTORY / "widget_measurements.js").read_text())


def get_displayed_members(lab):
    cells = lab.page.locator(".heads .model-section:first-child .cell.member")
    return cells.evaluate_all("cells => cells.map(cell => cell.dataset.head)")


def get_python_members(lab):
    return lab.execute_code("print(*explorer.circuit)").split()


def start_busy_cell(lab):
    lab.start_cell(BUSY_CELL)
    lab.page.wait_for_function(
        f"""() => {{
            const cell = jupyterapp.shell.currentWidget.content.widgets[{BUSY_CELL}];
            return cell.model.executionState === 'running' && cell.outputArea.node.textContent.includes('lock held');
        }}"""
    )


def test_graph_click_selects_head_and_markup_is_escaped(empty_lab):
    lab = empty_lab
    open_explorer(lab, f"{{{MARKUP!r}: model, 'b': model}}, task")
    lab.click_head("a1.h0")
    lab.wait_until_rendered("a1.h0 on the text")
    lab.click_element('.node[data-node="a1.h2"]')
    lab.wait_until_rendered("a1.h2 on the text")
    assert "".join(lab.get_texts(".on-text .model-section:first-child .clean .token")[1:]) == MARKUP.replace(" ", "")
    assert lab.page.locator(".arc").count() == 2  # one arc for each model, from the first token
    lab.click_element(".upstream .chip")
    lab.wait_until_rendered("a0.h1 on the text")
    lab.click_element(".clean .token")
    lab.page.locator(".clean .token:first-child.query").first.wait_for()
    lab.click_element(".toggle")
    lab.wait_until_rendered("1 head explains")
    assert get_python_members(lab) == ["a1.h2"] and lab.get_texts(".heads .model") == [MARKUP, "b"]
    lab.execute_code("explorer.circuit = ['1.0']")
    lab.page.locator('.member[data-head="a1.h0"]').first.wait_for()


def test_view_update_between_mouse_down_and_up_preserves_click(lab):
    targets = ['.cell[data-head="a0.h2"]', '.node[data-node="a0.h1"]', '.cell[data-head="a1.h1"]']
    # The label moves the boxes of the graph, and a prompt without a corrupt prompt moves the heatmap.
    updates = [
        "explorer.head = '1.0'",
        "explorer.labels = {'1.2': 'a long label'}",
        "explorer.custom_prompts = ['d a b', '']",
    ]
    expected = {"a0.h1", "a1.h2"}
    for target, update in zip(targets, updates, strict=True):
        lab.page.locator(target).first.hover()
        lab.page.keyboard.down("Shift")
        lab.page.mouse.down()
        lab.execute_code(update)
        lab.page.mouse.up()
        lab.page.keyboard.up("Shift")
        expected ^= {target.split('"')[1]}
        assert get_python_members(lab) == sorted(expected)
        lab.wait_until_rendered(f"{len(expected)} heads explain")
        assert get_displayed_members(lab) == sorted(expected)


def test_consecutive_clicks_are_kept_and_elements_are_updated_in_place(lab):
    elements = lab.page.evaluate_handle("[...document.querySelectorAll('.cell, .clean .token, [data-node=logits]')]")
    heads = [f"a{layer}.h{index}" for layer in range(2) for index in range(4)]
    for head in heads:  # each click's results arrive during the next click
        lab.click_head(head, modifiers=["Shift"])
    lab.wait_until_rendered("6 heads explain")
    assert get_python_members(lab) == get_displayed_members(lab) == sorted(set(heads) - {"a0.h1", "a1.h2"})
    assert elements.evaluate("elements => elements.filter(element => element.isConnected).length") == 8 + 4 + 1


def test_clicks_during_cell_execution_apply_before_next_cell(lab, notebook_directory):
    start_busy_cell(lab)
    for head in ("a0.h0", "a0.h2", "a1.h2"):
        lab.click_head(head, modifiers=["Shift"])
    lab.start_cell(PRINT_CELL)
    (notebook_directory / "release").touch()
    lab.page.get_by_text("a0.h0 a0.h1 a0.h2").wait_for()
    lab.wait_until_rendered("3 heads explain")


def test_display_matches_python_state_after_cell_execution_save_and_reload(lab, notebook_directory):
    start_busy_cell(lab)
    for head in ("a0.h0", "a0.h2", "a1.h1"):
        lab.click_head(head, modifiers=["Shift"])
    lab.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    lab.page.reload()
    (notebook_directory / "release").touch()
    lab.wait_until_rendered("heads explain")
    expected = ["a0.h0", "a0.h1", "a0.h2", "a1.h1", "a1.h2"]
    assert get_displayed_members(lab) == get_python_members(lab) == expected
    lab.click_head("a1.h3", modifiers=["Shift"])
    lab.wait_until_rendered("6 heads explain")
    assert get_python_members(lab) == [*expected, "a1.h3"]
    assert (notebook_directory / "a.ipynb").stat().st_size < 10**6


def test_click_on_stale_page_preserves_newer_python_circuit(lab):
    lab.page.locator('.cell[data-head="a1.h3"]').first.hover()
    lab.execute_code("explorer.send_state = lambda key=None: None; explorer.circuit = ['0.0']; del explorer.send_state")
    lab.click_head("a1.h3", modifiers=["Shift"])
    assert get_python_members(lab) == ["a0.h0", "a1.h3"]
    lab.wait_until_rendered("2 heads explain")
    assert get_displayed_members(lab) == ["a0.h0", "a1.h3"]


def test_label_input_applies_to_head_selected_while_typing(lab):
    lab.click_head("a0.h1")
    lab.wait_until_rendered("a0.h1 on the text")
    lab.click_element(".label")
    lab.page.keyboard.type("<i>a mover")
    lab.click_element('.node[data-node="a1.h2"]')
    lab.wait_until_rendered("a1.h2 on the text")
    assert lab.page.input_value(".circuits-explorer .label") == ""
    assert lab.execute_code("print(explorer.circuit.labels)") == "{'a0.h1': '<i>a mover'}"
    lab.execute_code("explorer.circuit = circuits.Circuit(planted.HEADS, labels={'1.2': 'copier'})")
    lab.wait_until_rendered("1.2 copier")
    assert "0.1 <i>a mover" in lab.get_texts(".node text")
    assert lab.page.input_value(".circuits-explorer .label") == "copier"


def test_keyboard_reaches_heads_tokens_and_arcs(lab):
    lab.click_head("a0.h1")
    lab.wait_until_rendered("a0.h1 on the text")  # the view update must preserve the focus
    lab.press_keys("ArrowRight", "Enter")
    lab.wait_until_rendered("a0.h2 on the text")
    lab.press_keys("ArrowDown", "Space")
    lab.wait_until_rendered("a1.h2 on the text")
    lab.press_keys("Shift+Enter")
    lab.wait_until_rendered("1 head explains")
    lab.press_keys(*["Shift+Tab"] * 4, "Enter")  # the heatmap is one tab stop, after three zoom buttons
    lab.wait_until_rendered("a1.h2 attends from")
    lab.press_keys("Escape", "Shift+Tab", "ArrowLeft", "Enter")
    lab.wait_until_rendered()
    assert lab.execute_code("print(explorer.query, explorer.key)") == "2 None"
    lab.page.keyboard.type("xdd")  # outside the widget, these cut and delete the cell
    lab.press_keys("Control+s")
    lab.page.wait_for_function("!jupyterapp.shell.currentWidget.model.dirty")


def test_typed_prompts_of_unequal_length_have_arcs(lab):
    lab.click_head("a0.h1")
    lab.click_element(".clean-input")
    lab.page.keyboard.type("The next")
    assert lab.page.input_value(".clean-input") == "The next"
    lab.press_keys("ControlOrMeta+a")
    lab.page.keyboard.type("d a b")
    lab.press_keys("Tab")
    lab.page.keyboard.type("c a e b")
    lab.press_keys("Enter")
    lab.wait_until_rendered("nats of the model's top prediction")
    assert lab.execute_code("print(explorer.custom_prompts)") == "['d a b', 'c a e b']"
    assert lab.get_texts(".prediction-model .chip")[0].startswith("d ")
    lab.click_head("a1.h2")
    lab.wait_until_rendered("a1.h2 on the text")
    assert "noising effect +" in lab.page.get_attribute('.arc[data-key="0"]', "aria-label")


def test_captions_state_directions_and_logits_and_mlps_are_selectable(lab):
    unit = "fractions of the clean-to-corrupt gap in logit_diff"
    for panel, direction in [
        ("heads", " denoising"),
        ("paths", " noising"),
        ("on-text", " noising"),
        ("detail", " denoising"),
    ]:
        (caption,) = lab.get_texts(f".{panel} .caption")
        assert direction in caption and unit in caption
    lab.click_element('.node[data-node="logits"]')
    lab.wait_until_rendered("logits on the text")
    assert lab.get_texts(".upstream .chip")[0].startswith("a1.h2 +1.0")
    lab.click_element(".upstream .chip")
    lab.wait_until_rendered("a1.h2 on the text")
    lab.click_element('.downstream [data-key^="m1"]')
    lab.wait_until_rendered("m1 on the text")
    assert lab.get_texts(".effect") and lab.get_texts(".downstream .chip")
    assert lab.page.evaluate("document.activeElement.matches('.detail .chip')")  # the clicked chip was removed


def test_circuit_figures_have_edges(lab):
    lab.click_head("a1.h0", modifiers=["Shift"])
    code = """
positional_circuit = circuits.find_circuit(model, planted.build_task(24), by_position=True, method="gradient")
for figure in (explorer.circuit.plot(), positional_circuit.plot_wiring()):
    print(any("a0.h1-&gt;a1.h2" in str(trace.hovertext) for trace in figure.data))"""
    assert lab.execute_code(code).split() == ["True", "True"]


def test_arc_click_on_unpaired_task_opens_explanation(empty_lab):
    lab = empty_lab
    open_explorer(lab, "model, circuits.Task.from_texts(['a b c', 'd b c', 'e a c'], answers=list('ade'))")
    assert "nats of logprob" in lab.get_texts(".heads .caption")[0] and lab.page.is_hidden(".corrupt-input")
    lab.click_head("a0.h1")
    lab.wait_until_rendered("a0.h1 on the text")
    lab.click_element(".arc circle")
    lab.wait_until_rendered("a0.h1 attends from c (2) to")
    assert lab.get_texts(".key-side .writer")[0] == "input"
    lab.click_element('.versus [data-key="-1"]')
    lab.wait_until_rendered("equal for all keys")
    assert lab.execute_code("print(explorer.explanation['planted'].describe_score())") == "a0.h1's score from 2 to 0"


def test_graph_arc_click_opens_explanation_of_its_head(empty_lab):
    lab = empty_lab
    open_explorer(lab, "model, circuits.explain_prediction(model, 'd a b', max_nodes=8)")
    assert [text[0] for text in lab.get_texts(".token-label")] == ["d", "a", "b"]
    x, y = lab.page.locator('.edge[data-key="input@0 logit"] .stroke').evaluate(
        """path => {
            const { x, y } = path.getPointAtLength(0.3 * path.getTotalLength()).matrixTransform(path.getScreenCTM());
            return [x, y];
        }"""
    )
    lab.page.mouse.click(x, y, delay=jupyterlab_driver.CLICK_MILLISECONDS)
    # Head 0.1 copies token 0 onto itself, and head 1.2 reads it from there.
    lab.wait_until_rendered("a1.h2 attends from b (2) to d (0)")
    lab.click_element('.head-parts [data-key="a1.h0"]')
    lab.wait_until_rendered("a1.h0 attends from b (2) to d (0)")
    assert lab.execute_code("print(explorer.edge, explorer.explanation.head)") == "('input@0', 'logit') a1.h0"
    lab.click_element(".upstream .through")  # the same edge, which selects its leading head again
    lab.wait_until_rendered("a1.h2 attends from")
    lab.click_element('.node[data-node="input@0"]')
    lab.wait_until_rendered("Inputsnone")
    assert min(text["contrast"] for text in measure_texts(lab)) >= 4.5


def test_text_is_legible_in_both_themes(lab):
    lab.click_element(".arc circle")
    lab.wait_until_rendered("attends from")
    for theme, is_dark in [("JupyterLab Dark", True), ("JupyterLab Light", False)]:
        lab.set_theme(theme)
        texts = measure_texts(lab)
        assert len(texts) > 50
        assert not [text for text in texts if text["contrast"] < 4.5 or (text["background"] < 0.25) != is_dark]


def test_two_models_of_32_heads_are_legible_and_zoom(empty_lab):
    lab = empty_lab
    open_explorer(lab, "dict(a=wide_model, b=wide_model), wide_task, [(1, index) for index in range(32)]")
    assert min(text["size"] for text in measure_texts(lab)) >= 10
    for panel, selector in [("heads", ".map"), ("paths", ".graph")]:
        drawing = lab.page.locator(f".{panel} {selector}").first
        width = drawing.bounding_box()["width"]
        lab.click_element(f".{panel} .zoom-in")
        lab.press_keys("+")
        assert drawing.bounding_box()["width"] == pytest.approx(1.25**2 * width, rel=0.04)  # a scroll bar may appear
    lab.click_head("a1.h31")
    lab.wait_until_rendered("a1.h31 on the text")
    assert lab.get_texts(".zoom-reset") == ["156%", "156%"]


def test_right_to_left_words_are_in_reading_order(empty_lab):
    lab = empty_lab
    open_explorer(lab, "wide_model, wide_task, []")
    for words, expected in [
        ([*ARABIC_WORDS, "a", "b"], ["a", "b", *ARABIC_WORDS[::-1], "<s>"]),
        (["english", *HEBREW_WORDS, "english"], ["<s>", "english", *HEBREW_WORDS[::-1], "english"]),
    ]:
        lab.execute_code(f"explorer.custom_prompts = [{' '.join(words)!r}, '']")
        lab.wait_until_rendered("".join(words))
        script = "tokens => tokens.sort((a, b) => a.offsetLeft - b.offsetLeft).map(token => token.textContent)"
        assert lab.page.locator(".clean .token").evaluate_all(script) == expected


def test_cell_reexecution_closes_previous_widget(lab):
    count_code = "import ipywidgets; print(len(ipywidgets.widgets.widget._instances))"
    widget_count = int(lab.execute_code(count_code))
    for _ in range(2):
        lab.run_cell(EXPLORE_CELL)
    lab.wait_until_rendered("2 heads explain")
    assert int(lab.execute_code(count_code)) <= widget_count + 2  # each closed explorer leaves one Layout widget


def test_kernel_restart_is_reported(lab):
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.click_head("a1.h1")
    lab.page.get_by_text("Run its cell again").wait_for(timeout=60_000)
    assert lab.page.get_attribute(".circuits-explorer", "data-state") == "disconnected"
