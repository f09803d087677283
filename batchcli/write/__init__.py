"""Renders rows in their output form, packs them into batches, and writes those to stdout or a folder."""
