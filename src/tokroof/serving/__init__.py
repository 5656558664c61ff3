"""From step times to latency and throughput under load."""
