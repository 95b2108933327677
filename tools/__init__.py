"""Commands beside the scripts: `python -m tools.sweep`, `tools.report`, `tools.watch` and `tools.benchmark`."""
