"""Graphs drawn at random, for pre-training."""
