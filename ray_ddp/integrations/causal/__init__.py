"""Causal language models of transformers: their loss without padding, DPO, and answers."""
