from fastshard.vision.jpeg._scan import RowReader, Scan

class Region(RowReader):
    def __init__(self, scan: Scan, points: bytes, top: int, bottom: int, left: int, right: int) -> None: ...
