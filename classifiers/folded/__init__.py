"""The backbones' frozen forms: the same function up to rounding, with only input gradients, and faster."""
