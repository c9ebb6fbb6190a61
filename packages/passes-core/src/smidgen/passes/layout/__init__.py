"""Removing permutes. The passes see a graph through a `Dialect`, so ATen and typed graphs share
one implementation. Cost is the bytes that permutes move, and no rewrite raises it.
"""
