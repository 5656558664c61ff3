"""Whether a measured speed is as it should be, and if not, why."""
