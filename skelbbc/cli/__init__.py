"""The commands, one file each: parse, call, print. They import torch only once they run."""
