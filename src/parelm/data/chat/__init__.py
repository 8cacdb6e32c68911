"""Conversations: reading them, rendering them with a chat template, and packing them."""
