"""Load, inspect, convert, fingerprint and validate Hugging Face and TransformerLens models."""
