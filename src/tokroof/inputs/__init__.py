"""From text and files to specs: catalogs, configs, GGUF, prices, traces and tables."""
