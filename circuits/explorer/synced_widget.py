"""Synchronise a widget's inputs between Python and the browser. `connection.js` is the browser's side.

1. The browser sends each edit as a custom message. Jupyter would queue trait updates while the kernel is busy, so the
   next cell would read stale values.
2. Python applies the edit, increments the revision, and publishes the inputs in the `selection` trait.
3. If its view is stale and no request is pending, the browser requests a view.
4. Python publishes the `view` trait for that revision: first without the slow fields, and then complete.
"""

import json
import re
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib.resources import files
from typing import Any, ClassVar

import anywidget
import traitlets
from IPython import get_ipython

from .. import config
from ..engine import enforce_full_precision

DEBOUNCE_SECONDS = 0.15  # after this interval without a browser message, no edit is assumed to be in flight
_IMPORT_STATEMENT = re.compile(r'^import \{[^}]*\} from "\./(.+)";\n', re.MULTILINE)
_widgets_by_cell: dict[str, tuple[str, list[SyncedWidget]]] = {}
"""For each notebook cell id: the message id of its latest execution, and the widgets that it created."""


def bundle_modules(entry_file: str) -> str:
    """Concatenate the JavaScript module `entry_file` and its transitive imports, with dependencies first.

    anywidget loads one module from a blob URL, where relative imports do not resolve. All top-level names of the
    modules must therefore be distinct.
    """
    sources: dict[str, str] = {}

    def add_module(file_name: str) -> None:
        source = files(__package__).joinpath(file_name).read_text("utf-8")
        for dependency in _IMPORT_STATEMENT.findall(source):
            add_module(dependency)
        sources.setdefault(file_name, _IMPORT_STATEMENT.sub("", source))

    add_module(entry_file)
    return "\n".join(sources.values())


class SyncedWidget(anywidget.AnyWidget):
    """A widget whose view is a function of its input traits. A subclass implements `_build_view`, and calls `_connect`.

    Attributes:
        INPUT_TRAITS: The names of the input traits, in the order in which an edit assigns them.
        DEPENDENT_TRAITS: For an input trait, the later ones that are reset to their defaults when it changes.
        SLOW_FIELDS: The view fields that are omitted from the first reply to a click.
    """

    INPUT_TRAITS: ClassVar[tuple[str, ...]] = ()
    DEPENDENT_TRAITS: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    SLOW_FIELDS: ClassVar[Collection[str]] = ()
    _css = files(__package__).joinpath("widget.css").read_text("utf-8")
    selection = traitlets.Dict().tag(sync=True)
    view = traitlets.Dict().tag(sync=True)

    def __init__(self, **inputs: Any) -> None:
        self._lock = threading.RLock()
        self._last_message_time = 0.0
        self._is_update_deferred = False
        self._revision = 0
        self._acknowledged: dict[str, int] = {}  # the sequence number of the last edit from each browser client
        super().__init__(**inputs)

    def _connect(self, deferred_fields: Collection[str] = ()) -> None:
        """Publish the first view, and start to handle edits. The browser requests `deferred_fields` when it renders."""
        self._publish_view(deferred_fields)
        self._publish_selection()
        self.observe(self._handle_trait_change, self.INPUT_TRAITS)
        self.on_msg(self._handle_browser_message)
        _close_replaced_widgets(self)

    def _build_view(self, deferred_fields: Collection[str]) -> dict[str, Any]:
        """Return the view of the input traits. Its `is_partial` is whether any of `deferred_fields` was omitted."""
        raise NotImplementedError

    def _refresh_measurements(self) -> None:
        """Discard the cached measurements that another cell has invalidated. It runs before each update."""

    def _get_inputs(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.INPUT_TRAITS}

    def _apply_edit(self, edit: Mapping[str, Any]) -> None:
        for name in self.INPUT_TRAITS:
            if name in edit.get("set", {}):
                setattr(self, name, edit["set"][name])

    @contextmanager
    def _defer_updates(self) -> Iterator[None]:
        """Suppress the update that each assignment of an input trait would publish."""
        with self._lock:
            was_deferred, self._is_update_deferred = self._is_update_deferred, True
            try:
                yield
            finally:
                self._is_update_deferred = was_deferred

    def _wait_for_pending_edits(self) -> None:
        """Block until no browser message has arrived for `DEBOUNCE_SECONDS`. Another thread may be handling edits."""
        while True:
            with self._lock:
                remaining_seconds = self._last_message_time + DEBOUNCE_SECONDS - time.monotonic()
            if remaining_seconds <= 0:
                return
            time.sleep(remaining_seconds)

    def _handle_browser_message(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        """Publish a view if `message` is a view request. Otherwise apply `message` as an edit of the input traits."""
        is_view_request = "view" in message
        with self._defer_updates():
            try:
                if is_view_request:
                    self._publish_view(self.SLOW_FIELDS, ())
                else:
                    self._revision += 1
                    self._acknowledged[message["client"]] = message["sequence"]
                    self._apply_edit(message)
            except ValueError:  # a failed view publishes its error, and an invalid edit is discarded
                pass
            finally:
                self._last_message_time = time.monotonic()
                self._publish_selection()
                if is_view_request:
                    self.send("done")

    def _handle_trait_change(self, change: Any) -> None:
        with self._lock:
            with self._defer_updates():
                for name in self.DEPENDENT_TRAITS.get(change["name"], ()):
                    setattr(self, name, self.trait_defaults(name))
            if not self._is_update_deferred:
                self._publish_update()

    def _publish_update(self) -> None:
        """Publish the inputs and their complete view as a new revision."""
        self._revision += 1
        try:
            self._publish_view(())
        finally:
            self._publish_selection()

    def _publish_selection(self) -> None:
        self.selection = self._get_inputs() | {"revision": self._revision, "acknowledged": dict(self._acknowledged)}

    @config.settings(progress=False, distributed=False)
    @enforce_full_precision
    def _publish_view(self, *stages: Collection[str]) -> None:
        """Publish one view per item of `stages`, a collection of field names to defer, until a view is complete.

        An exception is published and re-raised. Jupyter hides exceptions in callbacks, so the page would otherwise
        display the previous node's data under the new node's name.
        """
        header = {"selection": self._get_inputs(), "revision": self._revision, "id": self.model_id}
        try:
            if self._revision:  # the first view directly follows the measurements
                self._refresh_measurements()
            for deferred_fields in stages:
                serialized_view = json.dumps(header | self._build_view(deferred_fields))
                self.view = json.loads(serialized_view, parse_constant=lambda _: None)  # NaN and infinity become null
                if not self.view["is_partial"]:
                    break
        except BaseException as error:
            message = format_error(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
            self.view = self.view | header | {"error": message, "is_partial": False}
            raise


def format_error(error: ValueError) -> str:
    """Return the message of `error` without the index of its pair, which is 0 in a task of the displayed pair."""
    return re.sub(r"^In (pair|text) 0: ", "", str(error))


def _close_replaced_widgets(widget: SyncedWidget) -> None:
    """Register `widget` for the current cell, and close the widgets from that cell's previous execution.

    Re-executing a cell replaces its output, but Jupyter would retain the old widgets and their models.
    """
    request: dict[str, Any] = getattr(get_ipython(), "get_parent", dict)()
    if cell_id := request.get("metadata", {}).get("cellId"):
        execution_id, cell_widgets = _widgets_by_cell.get(cell_id, ("", []))
        if execution_id != request["msg_id"]:
            for replaced_widget in cell_widgets:
                replaced_widget.close()
            cell_widgets = []
        _widgets_by_cell[cell_id] = request["msg_id"], [*cell_widgets, widget]
