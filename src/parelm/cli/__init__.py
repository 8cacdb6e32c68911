"""The command line. It imports PyTorch only once a command needs it, so that help is instant."""
