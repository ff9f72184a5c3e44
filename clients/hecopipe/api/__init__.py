"""The OpenAI HTTP API, over a model that is loaded across the stages."""
