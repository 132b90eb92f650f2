// The browser's side of the protocol in synced_widget.py.
// Python holds the authoritative selection. The browser sends only deltas, so a stale page cannot overwrite it.

export class Connection {
  isDisconnected = false;
  #model;
  #onChange;
  #clientId = Math.random().toString(36).slice(2);
  #pendingEdits = [];
  #sequence = 0;
  #isViewRequested = false;

  constructor(model, onChange) {
    this.#model = model;
    this.#onChange = onChange;
    model.on("change:view", onChange);
    model.on("change:selection", () => {
      onChange();
      this.#requestView();
    });
    model.on("msg:custom", () => {
      this.#isViewRequested = false;
      this.#requestView();
    });
    model.on("comm_live_update", () => this.#checkConnection());
  }

  get view() {
    return this.#model.get("view");
  }

  // Python's selection, with the edits that it has not yet acknowledged.
  get state() {
    return this.#listPendingEdits().reduce(applyEdit, this.#model.get("selection"));
  }

  get isViewStale() {
    return this.#listPendingEdits().length > 0 || this.view.revision < this.state.revision || this.view.is_partial;
  }

  sendEdit(changes) {
    if (this.isDisconnected) return;
    const edit = { ...changes, client: this.#clientId, sequence: ++this.#sequence };
    this.#pendingEdits.push(edit);
    this.#model.send(edit);
    this.#requestView();
    this.#onChange();
    this.#checkConnection();
  }

  setInputs(inputs) {
    this.sendEdit({ set: inputs });
  }

  #listPendingEdits() {
    const acknowledgedSequence = this.#model.get("selection").acknowledged[this.#clientId] ?? 0;
    this.#pendingEdits = this.#pendingEdits.filter((edit) => edit.sequence > acknowledgedSequence);
    return this.#pendingEdits;
  }

  #requestView() {
    if (this.#isViewRequested || this.isDisconnected || !this.isViewStale) return;
    this.#isViewRequested = true;
    this.#model.send({ view: true });
  }

  async #checkConnection() {
    const widgetModel = await this.#model.widget_manager?.get_model(this.view.id).catch(() => ({ comm_live: false }));
    this.isDisconnected = widgetModel?.comm_live === false;
    if (this.isDisconnected) this.#onChange();
  }
}

// Return `selection` with `edit` applied, as `Explorer._apply_edit` computes it.
function applyEdit(selection, { set, members, labels }) {
  const result = { ...selection, ...set };
  if (members) result.members = [...new Set([...selection.members, ...Object.keys(members)])].filter((name) => members[name] ?? true);
  if (labels) result.labels = { ...selection.labels, ...labels };
  return result;
}
