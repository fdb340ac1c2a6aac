"""What the tests run on: the command, real servers, and small datasets."""
