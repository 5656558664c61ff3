"""What the predictor is given: a model, a device, formats, an engine and a load."""
