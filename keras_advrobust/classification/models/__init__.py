"""The classifiers' networks, and their pretrained weights."""
