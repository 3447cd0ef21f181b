from fastshard.vision._geometry import Geometry
from fastshard.vision._recipe import Recipe
from fastshard.vision._sources import Source

def resample(
    source: Source, geometry: Geometry, recipe: Recipe, address: int, channels_last: bool, streaming: bool
) -> bool: ...
