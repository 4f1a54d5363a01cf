"""What a model family is built from, and the decoder that runs any family on any back end.

docs/extending.md shows how a family uses them.
"""
