"""What the tests run on: the command, real servers, small datasets and small models."""
