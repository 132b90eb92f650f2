"""Jupyter widgets for inspecting and editing a head circuit, and for inspecting an attribution graph.

1. `factory.py` validates the arguments of `explore`, and creates a widget.
2. `widget.py` and `graph_widget.py` define the widgets' inputs. `synced_widget.py` synchronises them with the browser.
3. `view.py` and `graph_view.py` convert the inputs to a JSON view, from the measurements of `model_state.py`,
   `pair_state.py` and `link_explanation.py`.
4. `widget.js` and `graph_widget.js` render that view, with the other JavaScript modules.
"""
