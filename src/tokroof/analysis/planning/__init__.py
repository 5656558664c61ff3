"""The cheapest ways to meet a latency target, and the commands that start them."""
