"""Tokenisers: finding their files, turning texts into ids, and rendering conversations."""
