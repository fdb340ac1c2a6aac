"""To be written."""

from argparse import ArgumentParser


def add_arguments(parser: ArgumentParser) -> None:
    """To be written."""
