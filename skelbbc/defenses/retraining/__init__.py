"""Defences that train a new model, each as a loss on the one training loop."""
