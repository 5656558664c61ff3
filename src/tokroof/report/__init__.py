"""Results as tables, JSON, CSV, charts and HTML."""
