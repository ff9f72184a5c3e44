"""Exporting a model for llama.cpp and Ollama."""
