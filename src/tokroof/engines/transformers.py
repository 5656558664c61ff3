"""Hugging Face transformers, through its own `generate`."""

from tokroof.core.specs.device import Device
from tokroof.engines.base import EngineRules


class Rules(EngineRules):
    def obstacle(self, device: Device) -> str | None:
        return None

    def peak_step_tokens(self, token_budget: int, batch_tokens: int, prompt_tokens: int) -> int:
        """It reserves nothing ahead: a step takes what its prompt needs."""
        return prompt_tokens
