"""Attribution graphs: exact linear explanations of one prediction (Ameisen et al., 2025).

1. `explain.py` tokenises the prompt, checks the memory estimate, and builds the engine's `FrozenModel`.
2. `expansion.py` selects the neurons or features with the most influence on the logit.
3. `assembly.py` computes the edges among them, and splits each edge that crosses tokens among the heads.
4. `adjacency.py` stores the edges, and defines influence, predicted effects and pruning.
5. `graph.py` is the result. `verification.py` tests it by ablation, and `neuronpedia.py` exports it.
"""
