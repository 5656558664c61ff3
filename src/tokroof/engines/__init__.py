"""Serving engines: their rules, their defaults and their fitted constants."""
