"""llama.cpp's GGUF files, as a transformers configuration and tensors under the model's own names."""
