"""One module for each family of benchmark tools, converting to vLLM's definitions."""
