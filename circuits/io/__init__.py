"""File input and output: atomic writes, versioned bundles, format migrations and table readers."""
