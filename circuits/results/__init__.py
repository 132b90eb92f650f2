"""Code that all results share: display, serialization, provenance and confidence intervals."""
