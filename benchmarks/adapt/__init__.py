"""The study of docs/adapt-study.md: `adapt` against the download and open_clip, on real domains."""
