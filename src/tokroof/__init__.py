"""Will this LLM fit, how fast is it, why, and what does it cost?"""
