"""The masks against the RFCs' test vectors, and by their properties."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octfl.federation.privacy import masks

hexed = bytes.fromhex


def test_the_shared_secret_is_that_of_rfc_7748_section_6_1():
    alice = hexed("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
    bob = hexed("5dab087e624a8a4b79e17f8b83800ee66f3bb1292618b6fd1c2f8b27ff88e0eb")

    assert masks.public_key(alice).hex() == "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"
    assert masks.public_key(bob).hex() == "de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f"
    for private, other in ((alice, bob), (bob, alice)):
        secret = masks.shared_secret(private, masks.public_key(other))
        assert secret.hex() == "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"


def test_a_key_that_would_make_the_secret_zero_is_refused():
    with pytest.raises(ValueError, match=r"(?i)shared key"):
        masks.shared_secret(masks.new_key(), bytes(32))


def test_a_pairs_seed_is_the_hkdf_of_rfc_5869_case_1():
    seed = masks.pair_seed(b"\x0b" * 22, bytes(range(13)), bytes(range(0xF0, 0xFA)))
    assert seed.hex() == "3cb25f25faacd57a90434f64d0362f2a2d2d0a90cf1a5a4c5db02d56ecc4c5bf"


def test_a_mask_is_the_chacha20_stream_of_rfc_8439_appendix_a_1():
    words = np.zeros(16, masks.WORD)
    masks.apply_masks(words, [bytes(32)], [])
    assert words.tobytes().hex() == (
        "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
        "da41597c5157488d7724e03fb8d84a376a43b8f41518a11cc387b669b2ee6586"
        "9f07e7be5551387a98ba977c732d080dcb0f29a048e3656912c6533e32ee7aed"
        "29b721769ce64e43d57133b074d839d531ed1f28510afb45ace10a1f4b794d6f"
    )


def test_a_long_mask_never_repeats_and_every_bit_is_even():
    words = np.zeros(100_000, masks.WORD)
    masks.apply_masks(words, [bytes(range(32))], [])
    ones = np.unpackbits(words.view(np.uint8)).reshape(-1, 64).mean(axis=0)
    assert len(np.unique(words)) == len(words)
    assert np.abs(ones - 0.5).max() < 0.01


def test_fixed_point_rounds_to_the_nearest_step():
    words = masks.to_fixed(np.array([1, -1, 0.6 * 2**-24, 0.4 * 2**-24]), 3)
    assert words.tolist() == [2**24, 2**64 - 2**24, 1, 0]
    assert masks.from_fixed(words).tolist() == [1, -1, 2**-24, 0]


@pytest.mark.parametrize("sites", [3, 4, 5, 30, 32])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_values_add_up_without_a_wrap_and_larger_ones_are_refused(sites, sign):
    largest = sign * np.nextafter(masks.limit(sites), 0)
    total = np.sum([masks.to_fixed(np.array([largest]), sites)] * sites, axis=0)

    assert masks.from_fixed(total)[0] == pytest.approx(sites * largest)
    for value in (sign * masks.limit(sites), sign * np.inf, np.nan):
        with pytest.raises(masks.OutOfRange):
            masks.to_fixed(np.array([0, value]), sites)


@given(
    present=st.lists(st.booleans(), min_size=3, max_size=9).filter(any),
    length=st.sampled_from([1, 7, 40_000]),
    seed=st.integers(0, 99),
)
def test_any_set_of_absentees_gives_the_exact_sum_of_the_rest(present, length, seed):
    rng, names = np.random.default_rng(seed), [f"site-{k * 7}" for k in range(len(present))]
    keys, own = ({name: rng.bytes(32) for name in names} for _ in range(2))
    values = {name: rng.normal(size=length) * 10.0 ** rng.integers(-4, 9) for name in names}
    listed = [name for name, there in zip(names, present, strict=True) if there]
    total, exact = np.zeros((2, length), masks.WORD)

    for name in listed:
        secrets = {o: masks.shared_secret(keys[name], masks.public_key(keys[o])) for o in names if o != name}
        pairs = {other: masks.pair_seed(secret, b"exchange", b"context") for other, secret in secrets.items()}
        words = masks.to_fixed(values[name], len(names))
        exact += (plain := words.copy())
        masks.mask(words, name, own[name], pairs)
        assert (words != plain).all()
        total += words
        masks.unmask(total, name, own[name], {other: pair for other, pair in pairs.items() if other not in listed})

    assert (total == exact).all()
    expected = np.sum([values[name] for name in listed], axis=0)
    np.testing.assert_allclose(
        masks.from_fixed(total), expected, rtol=0, atol=len(listed) * 2**-25 + 1e-14 * np.abs(expected).max()
    )
