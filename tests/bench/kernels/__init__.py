"""Our kernels and TensorFlow's, as calls that can be timed in this process."""
