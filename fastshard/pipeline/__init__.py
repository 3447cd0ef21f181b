"""Datasets, stages, handlers, and the fusing of image stages."""

import lazy_loader

# Programs written for webdataset find DataPipeline here.
__getattr__, __dir__, __all__ = lazy_loader.attach("fastshard.pipeline", submod_attrs={"pipeline": ["DataPipeline"]})
