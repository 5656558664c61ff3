"""Scoring against measurement tables, and fitting the constants to them."""
