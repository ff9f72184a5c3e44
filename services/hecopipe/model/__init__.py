"""Any Hugging Face causal language model, cut into stages. docs/models.md explains the method."""
