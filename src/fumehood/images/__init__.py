"""Images with no engine: fetch, verify, unpack and cache them.

A back end starts from `fumehood.backends.engine_images`, which adds the local engine.
"""

from fumehood.images.cache import Image

__all__ = ["Image"]
