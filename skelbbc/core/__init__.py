"""What every domain shares. This file imports nothing, so that errors and progress load without torch."""
