"""64-bit CUDA kernels, compiled and launched through CuPy. They work on raw device pointers."""
