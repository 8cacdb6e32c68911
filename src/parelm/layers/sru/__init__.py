"""The Simple Recurrent Unit and its kernels."""
