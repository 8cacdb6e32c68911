"""Errors, configs, the clock and safe files: what every other package builds on."""
