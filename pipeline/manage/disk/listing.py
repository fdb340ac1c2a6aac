"""The earlier place of these two functions, until their last users have moved."""

from pipeline.manage.disk.removal import format_bytes, format_summary

__all__ = ["format_bytes", "format_summary"]
