"""What one deployment holds in memory, and what one step takes."""
