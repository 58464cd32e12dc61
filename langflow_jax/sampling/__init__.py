"""Samplers, and what drives them: prompts, guidance and editing."""
