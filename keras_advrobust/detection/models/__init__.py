"""The detectors' networks, and their pretrained weights."""
