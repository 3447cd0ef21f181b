"""The formats other than images and pickles, and the chain of handlers, against webdataset."""

import gzip
import io
import pickle
import subprocess
import sys
import tracemalloc
import wave

import av
import numpy as np
import pytest
import torch
import webdataset as wds
from cliplib import no_ffmpeg_threads_are_left  # noqa: F401

import fastshard
from fastshard import codecs
from fastshard.codecs import Continue, Decoder, ImageHandler, extras, handle_extension, tenbin
from fastshard.errors import DecodingError

ARRAY = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
RECORD = {"name": "Zoë", "box": [1, 2.5], "seen": None}
VALUES = {
    "cls cls2 index inx id": -12,
    "txt text transcript": "naïve 猫\r\n",
    "json jsn meta.json json.gz": RECORD,
    "pyd pickle path.pickle": (b"\0", {1, 2}, RECORD),
    "pth": {"weights": torch.from_numpy(ARRAY)},
    "npy npy.gz": ARRAY,
    "npz": {"a": ARRAY, "b": ARRAY > 3},
    "ten tb": [ARRAY, np.arange(70, dtype=np.uint8)],
    "mp msg": RECORD,
}
# webdataset lacks one direction of these, or needs an unmaintained library.
OURS_ONLY = {"class count": 5, "html htm": "<p>é", "pkl": RECORD, "tenbin": [ARRAY], "msgpack cbor": {1: RECORD}}


def cases(table):
    return [pytest.param(field, value, id=field) for fields, value in table.items() for field in fields.split()]


def encode(field, value):
    return codecs.make_encoder(True)({field: value})[field]


def decode(field, data, *handlers, **options):
    return Decoder(handlers, **options)({"__key__": "k1", "__url__": "s.tar", field: data})[field]


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    np.testing.assert_equal(
        *(torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, x) for x in (actual, expected))
    )


@pytest.mark.parametrize(("field", "value"), cases(VALUES))
def test_each_library_reads_what_the_other_writes(field, value):
    assert_same(wds.Decoder([])({field: encode(field, value)})[field], value)
    assert_same(decode(field, bytes(wds.writer.make_encoder(True)({field: value})[field])), value)


@pytest.mark.parametrize(("field", "value"), cases(OURS_ONLY))
def test_further_extensions_round_trip(field, value):
    assert_same(decode(field, encode(field, value)), value)


def test_cbor_matches_the_example_in_its_specification():
    assert encode("cbor", {"a": 1, "b": [2, 3]}) == bytes.fromhex("a26161016162820203")


@pytest.mark.parametrize("value", [ARRAY.T, torch.from_numpy(ARRAY).permute(2, 1, 0)])
def test_safetensors_keeps_the_values_of_a_transposed_input(value):
    assert_same(decode("safetensors", encode("safetensors", {"x": value})), {"x": torch.as_tensor(value)})


@pytest.mark.parametrize(
    "array",
    [ARRAY.T, ARRAY[:, ::2], ARRAY.astype(">f4"), np.array(3), np.zeros((0, 3)), np.ones(2, "i4,2f8"), np.array(["é"])],
)
def test_npy_reads_like_numpy(array):
    data = encode("npy", array)
    actual, expected = decode("npy", data), np.load(io.BytesIO(data))
    np.testing.assert_array_equal(actual, array, strict=True)
    assert actual.strides == expected.strides
    assert actual.flags.writeable


@pytest.mark.parametrize("array", [ARRAY.T, ARRAY.astype(">f4"), np.array(3), np.zeros((0, 3)), np.ones(3, "u4")])
def test_tenbin_keeps_odd_arrays(array):
    (actual,) = decode("ten", encode("ten", array))
    assert actual.shape == array.shape
    np.testing.assert_array_equal(actual, array)


def test_tenbin_files_equal_those_of_webdataset(tmp_path):
    ours, theirs = tmp_path / "a.ten", tmp_path / "b.ten"
    tenbin.save(ours, ARRAY, ARRAY[0], infos=["x", "y"])
    wds.tenbin.save(str(theirs), ARRAY, ARRAY[0], infos=["x", "y"])
    assert ours.read_bytes() == theirs.read_bytes()
    assert_same(tenbin.load(theirs, infos=True), ([ARRAY, ARRAY[0]], ["x", "y"]))
    with pytest.raises(ValueError, match="labels"):
        tenbin.load(theirs, infos=["x", "z"])


@pytest.mark.parametrize("field", ["npy", "ten", "npy.gz"])
def test_a_cut_array_raises(field):
    data = encode(field, np.arange(64))
    for length in range(1, len(data), 7):
        with pytest.raises(DecodingError):
            decode(field, data[:length])


def test_npy_does_not_unpickle_objects():
    with pytest.raises(DecodingError, match="allow_pickle=False"):
        decode("npy", wds.numpy_dumps(np.array([{}])))


@pytest.mark.parametrize("label", [np.int16(1), torch.tensor(1), True, "1"])
def test_any_integer_is_written_as_digits(label):
    assert encode("cls", label) == b"1"


def test_json_takes_numpy_values():
    assert encode("json", {"a": np.int64(1), "b": np.ones(2)}) == b'{"a": 1, "b": [1.0, 1.0]}'


def test_serialised_values_pass_through():
    zipped = gzip.compress(b"[1]")
    assert [encode("json", '{"a":1}'), encode("jpg", b"raw"), encode("json.gz", zipped)] == [b'{"a":1}', b"raw", zipped]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("cls", 1.5, "one integer"),
        ("txt", 1, "expected a str"),
        ("json", {1}, "cannot hold a set"),
        ("npy", {"a": 1}, "Python objects"),
        ("npz", ARRAY, "dict of arrays"),
        ("ten", ARRAY > 0, "not bool"),
        ("label", 1, "no encoder .* cls"),
    ],
)
def test_a_value_that_does_not_fit_its_extension_is_refused(field, value, message):
    with pytest.raises(ValueError, match=f"field '{field}'.*{message}"):
        encode(field, value)


@pytest.mark.parametrize(
    ("field", "data", "value"),
    [
        ("cls", b"\xef\xbb\xbf7\r\n", 7),
        ("cls", b" 007\n", 7),
        ("cls", b"-1", -1),
        ("cls", b"999999999", 999_999_999),
        ("cls", b"9" * 30, 10**30 - 1),
        ("json", b'\xef\xbb\xbf{"a": 1}\r\n', {"a": 1}),
        ("json", '["é"]'.encode("utf-16"), ["é"]),
        ("json", b"null\n", None),
        ("json.gz", gzip.compress(b"null"), None),
        ("txt", b"\xef\xbb\xbfa cat\n", "a cat\n"),
        ("txt", b"", ""),
        ("txt.gz", gzip.compress(b"a" * 10**5) + gzip.compress(b"b"), "a" * 10**5 + "b"),
        ("unknown", b"\xff", b"\xff"),
        ("unknown.gz", gzip.compress(b"\xff"), b"\xff"),
        ("__note__", b"text", "text"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_fields_read_as_people_save_them(field, data, value):
    assert decode(field, data) == value


@pytest.mark.parametrize(
    ("field", "data", "message"),
    [
        ("txt", "é".encode("cp1252"), "save the text as UTF-8"),
        ("json", '"é"'.encode("cp1252"), "save the text as UTF-8"),
        ("cls", b"", "one integer"),
        ("cls", b"cat", "one integer.*b'cat'"),
        ("json", b"{", "line 1 column 2"),
        ("cls", 3, "partial=True"),
    ],
)
def test_an_error_names_shard_key_field_and_cause(field, data, message):
    sample = {"__key__": "k1", "__url__": "s.tar", field: data}
    for call in Decoder(), lambda sample: Decoder().decode_field(sample, field):
        with pytest.raises(DecodingError, match=f"'{field}' of sample 'k1' in s.tar.*{message}") as caught:
            call(sample)
        assert caught.value.sample is sample
        assert not isinstance(caught.value.__cause__, DecodingError | None)


def test_a_tuple_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match="before to_tuple"):
        Decoder()((b"1",))


@pytest.mark.parametrize("field", ["bin.gz", "npz"])
def test_a_field_that_expands_past_the_limit_is_refused_in_bounded_memory(field):
    data = gzip.compress(bytes(1 << 20)) * 2000 if field == "bin.gz" else encode(field, {"a": np.zeros(1 << 18)})
    tracemalloc.start()
    try:
        with pytest.raises(DecodingError, match=r"over 1,500,000 bytes.*max_decompressed="):
            decode(field, data, max_decompressed=1_500_000)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def shout(key, data):
    return data.upper() if key == ".a.txt" else None


@pytest.mark.parametrize(
    "build",
    [
        lambda lib: lib.Decoder([shout]),
        lambda lib: lib.Decoder([lib.handle_extension("A.txt xt cls", len)]),
        lambda lib: lib.Decoder([lib.handle_extension("txt", lambda data: None)]),
        lambda lib: lib.Decoder([lambda key, data: lib.Continue(".json", data) if key == ".bin" else None]),
        lambda lib: lib.Decoder([], only="cls txt.gz"),
        lambda lib: lib.Decoder([], pre=[]),
        lambda lib: lib.Decoder([], pre=[shout, lib.gzfilter], post=[lambda key, data: key]),
        lambda lib: lib.Decoder([shout], post=[]),
    ],
)
def test_the_chain_behaves_like_that_of_webdataset(build):
    sample = {"__key__": "k", "a.txt": b"a", "aa.txt": b"b", "txt.gz": gzip.compress(b"c"), "cls": b"4", "bin": b"[5]"}
    original = dict(sample)
    decoder = build(codecs)
    assert decoder(sample) == decoder(sample) == build(wds)(sample)
    assert sample == original


def test_partial_keeps_decoded_values():
    assert Decoder(partial=True)({"cls": 3, "txt": b"a"}) == {"cls": 3, "txt": "a"}


def test_a_bad_handler_is_refused_at_once():
    with pytest.raises(ValueError, match=r"unknown image spec 'pli'.*pil"):
        Decoder(["pli"])
    with pytest.raises(TypeError, match="function of"):
        Decoder([None])


class CustomImages(ImageHandler):
    def __call__(self, key, data):
        return Continue(key, data)


@pytest.mark.parametrize(
    ("decoder", "field", "spec"),
    [
        (Decoder(["pil"]), "left.jpg", "pil"),
        (Decoder(["pil"]), "jpg.gz", None),
        (Decoder(["pil"]), "cls", None),
        (Decoder([]), "jpg", None),
        (Decoder(["pil"], only="cls"), "jpg", None),
        (Decoder(["pil"]).leaving(["jpg"]), "jpg", None),
        (Decoder([shout, "pil"]), "jpg", None),
        (Decoder(["pil"], pre=[shout]), "jpg", None),
        (Decoder([CustomImages("pil")]), "jpg", None),
        (Decoder(["torch", shout]), "jpg", "torch"),
        (Decoder([handle_extension("jpg", len), "pil"]), "jpg", None),
        (Decoder([codecs.torch_audio, ImageHandler("native", "png"), "torchrgb8"]), "jpg", "torchrgb8"),
    ],
)
def test_image_spec_is_given_only_when_certain(decoder, field, spec):
    assert decoder.image_spec(field) == spec


def test_leaving_does_not_affect_the_original():
    sample = {"cls": b"1", "txt": b"a"}
    decoder = Decoder()
    assert decoder(sample) == {"cls": 1, "txt": "a"}
    assert decoder.leaving(["cls"])(sample) == {"cls": b"1", "txt": "a"}
    assert decoder.decode_field(sample, "cls") == 1


def test_a_used_decoder_pickles():
    decoder = Decoder(["pil", shout, handle_extension("bin", len), codecs.torch_video], allow_classes=[Continue])
    sample = {"bin": b"abc", "pkl.gz": encode("pkl.gz", Continue("a", 1)), "npz": encode("npz", {})}
    assert (
        decoder(sample)
        == pickle.loads(pickle.dumps(decoder))(sample)
        == {"bin": 3, "pkl.gz": Continue("a", 1), "npz": {}}
    )


def test_a_missing_extra_names_the_install(monkeypatch):
    extras.require.cache_clear()
    monkeypatch.setitem(sys.modules, "msgpack", None)
    with pytest.raises(DecodingError, match="pip install msgpack"):
        decode("mp", b"\x01")


@pytest.mark.parametrize("length", [5000, 2_500_000])
def test_audio_decodes_to_the_samples_written(length):
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, (length, 2), dtype="<i2")
    stream = io.BytesIO()
    with wave.open(stream, "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    waveform, rate = decode("wav", stream.getvalue(), codecs.torch_audio)
    assert rate == 8000
    assert torch.equal(waveform, torch.from_numpy(samples.T / np.float32(2**15)))


@pytest.mark.parametrize("layout", ["mono", "stereo", "7.1"])
@pytest.mark.parametrize("codec", ["pcm_u8", "pcm_s24le", "pcm_s64le", "pcm_f64le", "alac", "aac"])
def test_audio_of_any_sample_format_equals_what_ffmpeg_converts(codec, layout):
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, (1, 5000 * av.AudioLayout(layout).nb_channels), "i2")
    frame = av.AudioFrame.from_ndarray(samples, "s16", layout)
    frame.sample_rate, stream = 8000, io.BytesIO()
    with av.open(stream, "w", format="wav" if codec.startswith("pcm") else "mov") as container:
        track = container.add_stream(
            codec, rate=8000, layout="7.1(wide)" if (codec, layout) == ("alac", "7.1") else layout
        )
        container.mux([*track.encode(frame), *track.encode(None)])
    with av.open(io.BytesIO(stream.getvalue())) as container:
        resample = av.AudioResampler(format="flt").resample  # PyAV 17 crashes on making an array of eight planes
        pieces = [piece for frame in container.decode(audio=0) for piece in resample(frame)]
    expected = np.concatenate([piece.to_ndarray().reshape(piece.samples, -1) for piece in pieces]).T
    np.testing.assert_array_equal(decode("wav", stream.getvalue(), codecs.torch_audio)[0], expected)


def test_a_cut_wav_raises_and_one_written_to_a_pipe_reads():
    with wave.open(stream := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(4000))
    whole = stream.getvalue()
    with pytest.raises(DecodingError, match="cut short"):
        decode("wav", whole[:3000], codecs.torch_audio)
    piped = whole[:4] + b"\xff" * 4 + whole[8:40] + b"\xff" * 4 + whole[44:]
    assert decode("wav", piped, codecs.torch_audio)[0].shape == (1, 2000)


def test_video_decodes_to_the_frames_written():
    frames = np.stack([np.full((32, 48, 3), (40 * index, 200, 30), np.uint8) for index in range(5)])
    stream = io.BytesIO()
    with av.open(stream, "w", format="mp4") as container:
        track = container.add_stream("mpeg4", rate=10)
        track.width, track.height = 48, 32
        for frame in [*(av.VideoFrame.from_ndarray(pixels, format="rgb24") for pixels in frames), None]:
            container.mux(track.encode(frame))
    video, audio, info = decode("mp4", stream.getvalue(), codecs.torch_video)
    np.testing.assert_allclose(video.numpy(), frames, atol=6)
    assert (audio.numel(), info) == (0, {"video_fps": 10})
    again = fastshard.DataLoader(
        [stream.getvalue()], None, num_workers=1, timeout=30, collate_fn=lambda data: codecs.torch_video(".mp4", data)
    )
    assert next(iter(again))[0].equal(video)  # in a worker forked after the parent has decoded
    with pytest.raises(DecodingError, match="no audio stream"):
        decode("m4a", stream.getvalue(), codecs.torch_audio)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with wave.open("other.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(2000))
    with pytest.raises(DecodingError):
        decode("wav", b"ffconcat version 1.0\nfile other.wav\n", codecs.torch_audio)


def test_plain_fields_need_no_heavy_import():
    program = """
import io, sys
from fastshard.codecs import Decoder
from fastshard.shards.writer import TarWriter
with TarWriter(io.BytesIO()) as writer:
    writer.write({"__key__": "a", "jpg": b"", "cls": 1, "json": [], "pkl": {}})
Decoder(["pil"])({"cls": b"1", "json": b"[]"})
print(sorted({"numpy", "PIL", "torch"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
