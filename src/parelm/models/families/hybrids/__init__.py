"""Decoders with experts, recurrent or convolution layers, or state that blocks share."""
