"""The papers' experiments as a list of presets, and their pictures of filled gaps."""
