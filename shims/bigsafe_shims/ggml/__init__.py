"""The shims for ggml-python and llama-cpp-python."""
