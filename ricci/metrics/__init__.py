"""The metric ring, which brings device arrays to the host without waiting for them."""
