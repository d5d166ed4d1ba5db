"""The checkpoints of pyskl and MMAction2, and the preprocessing that they were trained behind."""
