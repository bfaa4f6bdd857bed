"""The training methods: CAP, and those that its paper compares it with."""
