"""The certified guard: a small network with proven bounds, which shortlists the classes that the victim may choose."""
