"""Requests played one by one through a scheduler, a KV cache and a router."""
