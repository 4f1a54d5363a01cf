"""Turns a reply's Markdown into a tree for the web UI to draw, in a process of its own."""
