"""Measurements of real servers: a load generator, and readers for other tools' results."""
