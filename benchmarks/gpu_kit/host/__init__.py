"""The code that travels in a pack. It imports neither TensorFlow nor Keras."""
