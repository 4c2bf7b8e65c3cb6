"""GGUF files for llama.cpp. Only this package needs the extra `gguf`."""
