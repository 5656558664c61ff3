"""Datasheet facts, prices, and the machine that we run on."""
