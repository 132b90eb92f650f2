"""Per-prompt metrics, and the statistics that are defined on them."""
