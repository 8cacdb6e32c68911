"""Optimizers, parameter groups and rate schedules."""
