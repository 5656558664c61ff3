"""The predictor: a deployment and a load in, a prediction out. It does no I/O."""
