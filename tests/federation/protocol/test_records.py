import numpy as np
import pytest
import torch

from octfl.common.errors import InputError
from octfl.federation.method import Judgement
from octfl.federation.protocol.records import Record, decode, encode, read_record, write_record
from octfl.storage.versions import Version


class Loose(Record):
    value: object


def test_the_encoding_keeps_values_and_types():
    arrays = [np.array(3), np.array([True]), np.arange(6, dtype=np.float32).reshape(2, 3).T, np.zeros((0, 4))]
    back = decode(encode(Loose(value={"arrays": arrays, "n": np.int64(2), "text": "é"})), Loose).value
    for before, after in zip(arrays, back.pop("arrays"), strict=True):
        np.testing.assert_array_equal(after, before, strict=True)
    assert back == {"n": 2, "text": "é"}


def test_the_encoding_refuses_tensors_other_records_and_newer_formats(tmp_path):
    with pytest.raises(TypeError, match="Tensor"):
        encode(Loose(value=torch.ones(1)))
    with pytest.raises(ValueError, match="verdict"):
        decode(encode(Loose(value=1)), Judgement)
    write_record(tmp_path / "record", Loose(value=1), 7)
    with pytest.raises(InputError, match="format version 7"):
        read_record(tmp_path / "record", Loose, Version.SITE_ROUND)
