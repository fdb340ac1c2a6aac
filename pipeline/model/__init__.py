"""The backbone, the textual head, the objectives that join them, and weight files."""
