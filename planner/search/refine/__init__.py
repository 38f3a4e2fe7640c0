"""Finer plans: layers and recomputed layers, chosen stage by stage."""
