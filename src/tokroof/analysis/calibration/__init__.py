"""Fitting the predictor to one server."""
