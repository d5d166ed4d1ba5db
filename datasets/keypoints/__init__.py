"""Bare keypoints, which come in no file: a window of a stream, or the raw input of an exported model."""
