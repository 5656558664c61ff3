"""The questions that users ask, each answered by the one predictor."""
