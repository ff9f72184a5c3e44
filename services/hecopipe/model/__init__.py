"""Any Hugging Face causal language model, split into stages. See docs/reference/models.md."""
