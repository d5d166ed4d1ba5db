"""What takes a run's model into service: the parts of an export, a stream of frames, and events."""
