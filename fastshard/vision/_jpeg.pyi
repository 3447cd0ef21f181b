from fastshard.vision._sources import Source

class JpegSource(Source):
    @property
    def has_metadata(self) -> bool: ...

def open_jpeg(data: bytes | bytearray | memoryview, max_pixels: float | None) -> JpegSource | None: ...
