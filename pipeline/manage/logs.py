"""The earlier place of `logs`, until its last user has moved."""

from pipeline.manage.status import logs

__all__ = ["logs"]
