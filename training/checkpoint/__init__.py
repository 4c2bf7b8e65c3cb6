"""Checkpoints: when they are written, how they are stored, and whether a run may go on from one."""
