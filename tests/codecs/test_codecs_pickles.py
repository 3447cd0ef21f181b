"""The allow-list for pickles and pth files."""

import collections
import copy
import dataclasses
import datetime
import io
import pathlib
import pickle
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, JpegImagePlugin

from fastshard.codecs import Decoder, imageencoder, make_encoder, torch_dumps, torch_loads
from fastshard.errors import DecodingError

PIXELS = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
TENSORS = [
    torch.arange(12.0).reshape(3, 4).T,
    torch.arange(9)[2:5],
    torch.tensor(True),
    torch.ones(2, dtype=torch.bfloat16),
    torch.ones(2, dtype=torch.float8_e4m3fn),
    torch.ones(2, requires_grad=True),
    torch.nn.Parameter(torch.ones(2)),
]


@dataclasses.dataclass
class Box:
    width: int


class Call:
    """Pickles as the call `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def legacy_torch_dumps(value):
    stream = io.BytesIO()
    torch.save(value, stream, _use_new_zipfile_serialization=False)
    return stream.getvalue()


def our_dumps(value):
    return make_encoder(True)({"pkl": value})["pkl"]


WRITERS = [
    *(("pkl", lambda value, protocol=protocol: pickle.dumps(value, protocol)) for protocol in (2, 3, 4, 5)),
    ("pkl", our_dumps),
    ("pth", torch_dumps),
    ("pth", legacy_torch_dumps),
]
every_writer = pytest.mark.parametrize(("field", "dumps"), WRITERS)


def decode(field, data, **options):
    return Decoder(**options)({field: data})[field]


@every_writer
def test_plain_data_loads_by_default(field, dumps):
    value = [
        (b"\xff", bytearray(b"a"), 1j, {1}, frozenset({2}), range(3), pathlib.Path("a/b"), datetime.date(2020, 1, 2)),
        (collections.OrderedDict(a=1), collections.defaultdict(int, a=1), collections.Counter("aab")),
        (np.float32(2), PIXELS, PIXELS.T, np.array(["a", None])),
    ]
    np.testing.assert_equal(decode(field, dumps(value)), value)


@every_writer
@pytest.mark.parametrize("format", [None, "JPEG", "PNG", "WEBP", "TIFF"])
def test_images_load_by_default(field, dumps, format):
    image = Image.open(io.BytesIO(imageencoder(PIXELS, format))) if format else Image.fromarray(PIXELS)
    actual = decode(field, dumps(image))
    assert type(actual) is type(image)
    assert actual.tobytes() == image.tobytes()


@every_writer
def test_tensors_load_by_default(field, dumps):
    # torch itself cannot unpickle float8 from its legacy format, which plain pickles use.
    tensors = [tensor for tensor in TENSORS if dumps in (torch_dumps, our_dumps) or tensor.dtype != torch.float8_e4m3fn]
    for actual, expected in zip(decode(field, dumps(tensors)), tensors, strict=True):
        assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
        assert (actual.tolist(), actual.requires_grad) == (expected.tolist(), expected.requires_grad)


@pytest.mark.parametrize(
    "tensor", [*TENSORS, torch.empty(0, 3), torch.tensor([1 + 2j]).conj(), torch.ones(1).expand(4)]
)
def test_a_pth_file_of_one_tensor_loads_as_in_torch(tensor):
    actual, expected = torch_loads(torch_dumps(tensor)), torch.load(io.BytesIO(torch_dumps(tensor)))
    assert (type(actual), repr(actual), actual.stride()) == (type(expected), repr(expected), expected.stride())


def test_views_in_a_pth_file_share_their_memory_and_a_storage_stays_one():
    whole = torch.arange(6)
    loaded = torch_loads(torch_dumps({"whole": whole, "end": whole[4:]}))
    loaded["end"] += 10
    assert loaded["whole"].tolist() == [0, 1, 2, 3, 14, 15]
    storage = torch_loads(torch_dumps([whole, torch.ones(2, dtype=torch.uint8).untyped_storage()]))[1]
    assert bytes(storage._untyped_storage) == b"\1\1"


@pytest.mark.parametrize("tensor", TENSORS)
def test_our_pickles_of_tensors_repeat_and_need_only_torch(tensor):
    first, second = copy.deepcopy(tensor), copy.deepcopy(tensor)
    assert our_dumps(first) == our_dumps(second)
    assert b"fastshard" not in our_dumps(tensor)
    assert pickle.loads(our_dumps(tensor)).tolist() == tensor.tolist()


@every_writer
def test_another_class_needs_allowing(field, dumps):
    data, name = dumps([Box(3)]), f"{__name__}.Box"
    with pytest.raises(DecodingError, match=rf"allow_classes=\['{name}'\]"):
        decode(field, data)
    for allowed in [Box], Box, [name], "all":
        assert decode(field, data, allow_classes=allowed) == [Box(3)]


@every_writer
def test_a_pickle_cannot_call_a_function(field, dumps, tmp_path):
    touch = Call(pathlib.Path.touch, tmp_path / "mark")
    nested = [
        Call(torch.storage._load_from_bytes, inner(touch)) for inner in (torch_dumps, legacy_torch_dumps, pickle.dumps)
    ]
    for value in touch, *nested:
        with pytest.raises(DecodingError, match="could run code"):
            decode(field, dumps(value))
    assert not (tmp_path / "mark").exists()


def test_a_pickled_image_cannot_open_a_file(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg")
    with pytest.raises(DecodingError):
        decode("pkl", pickle.dumps(Call(JpegImagePlugin.JpegImageFile, str(tmp_path / "a.jpg"))))


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch cannot write TorchScript")
def test_torchscript_is_refused():
    stream = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.save(torch.jit.script(torch.nn.Identity()), stream)
    with pytest.raises(pickle.UnpicklingError, match="TorchScript"):
        torch_loads(stream.getvalue())


def test_allow_classes_is_checked_at_once():
    with pytest.raises(TypeError, match="allow_classes takes"):
        Decoder(allow_classes=True)
