"""Plotly figures as plain JSON, for the page and the reports alike."""
