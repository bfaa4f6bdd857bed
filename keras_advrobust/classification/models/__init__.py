"""The classifiers' networks."""
