"""The classifiers' training methods: CAP, and the baselines that its paper compares it with."""
