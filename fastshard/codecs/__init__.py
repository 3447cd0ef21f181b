"""Encoders and decoders of sample fields, chosen by extension.

numpy, Pillow and torch are imported inside the functions that need them, so that packing bytes loads none of them.
"""

from fastshard.codecs.arrays import (
    npy_loads,
    npz_loads,
    numpy_dumps,
    numpy_npz_dumps,
    tenbin_dumps,
    tenbin_loads,
)
from fastshard.codecs.decoder import Decoder, default_decoder, default_post_handlers, default_pre_handlers
from fastshard.codecs.encoder import encode_based_on_extension, encode_based_on_extension1, make_encoder
from fastshard.codecs.extras import cbor_dumps, cbor_loads, mp_dumps, msgpack_loads
from fastshard.codecs.handlers import (
    Continue,
    ImageHandler,
    basichandlers,
    gzfilter,
    handle_extension,
    imagehandler,
    torch_audio,
    torch_video,
)
from fastshard.codecs.images import IMAGE_EXTENSIONS, imageencoder, imagespecs
from fastshard.codecs.pickles import torch_dumps, torch_loads, unpickle_loads
from fastshard.codecs.table import add_handlers, decoders, default_handlers, make_handlers

__all__ = [
    "IMAGE_EXTENSIONS",
    "Continue",
    "Decoder",
    "ImageHandler",
    "add_handlers",
    "basichandlers",
    "cbor_dumps",
    "cbor_loads",
    "decoders",
    "default_decoder",
    "default_handlers",
    "default_post_handlers",
    "default_pre_handlers",
    "encode_based_on_extension",
    "encode_based_on_extension1",
    "gzfilter",
    "handle_extension",
    "imageencoder",
    "imagehandler",
    "imagespecs",
    "make_encoder",
    "make_handlers",
    "mp_dumps",
    "msgpack_loads",
    "npy_loads",
    "npz_loads",
    "numpy_dumps",
    "numpy_npz_dumps",
    "tenbin_dumps",
    "tenbin_loads",
    "torch_audio",
    "torch_dumps",
    "torch_loads",
    "torch_video",
    "unpickle_loads",
]
