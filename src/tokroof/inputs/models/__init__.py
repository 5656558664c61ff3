"""Model shapes, and the readers that make them from configs and GGUF headers."""
