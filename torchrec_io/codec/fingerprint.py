"""FarmHash's Fingerprint64, whose values are fixed for ever. TensorFlow hashes strings with it.

The arithmetic is modulo 2**64. Sums and products are masked only before a shift or rotation.
"""

import struct

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_MASK = 2**64 - 1


def fingerprint64(data: bytes) -> int:
    return (_of_short(data) if len(data) <= 64 else _of_long(data)) & _MASK


def _rotate(x: int, bits: int) -> int:
    x &= _MASK
    return (x >> bits | x << 64 - bits) & _MASK


def _fold(x: int) -> int:
    x &= _MASK
    return x ^ x >> 47


def _mix(a: int, b: int, factor: int) -> int:
    return _fold((b ^ _fold((a ^ b) * factor)) * factor) * factor


def _of_short(data: bytes) -> int:
    """Hash up to 64 bytes, by words from both ends that may overlap in the middle."""

    def word(at: int, form: str = "<Q") -> int:
        return int(struct.unpack_from(form, data, at)[0])

    size = len(data)
    factor = _K2 + 2 * size
    if size == 0:
        return _K2
    if size < 4:
        return _fold((data[0] + 256 * data[size // 2]) * _K2 ^ (size + 4 * data[-1]) * _K0) * _K2
    if size < 8:
        return _mix(size + 8 * word(0, "<I"), word(-4, "<I"), factor)
    if size <= 16:
        head, tail = word(0) + _K2, word(-8)
        return _mix(_rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor, factor)
    a, b, c = word(0) * (_K1 if size <= 32 else _K2), word(8), word(-8) * factor
    left = _rotate(a + b, 43) + _rotate(c, 30) + word(-16) * _K2
    outer = _mix(left, a + _rotate(b + _K2, 18) + c, factor)
    if size <= 32:
        return outer
    d, e, f = word(16) * factor, word(24), (left + word(-32)) * factor
    left = _rotate(d + e, 43) + _rotate(f, 30) + (outer + word(-24)) * factor
    return _mix(left, d + _rotate(e + a, 18) + f, factor)


def _absorb_half(words: tuple[int, ...], a: int, b: int) -> tuple[int, int]:
    first = a + words[0]
    three = first + words[1] + words[2]
    second = _rotate(b + first + words[3], 21) + _rotate(three, 44) + first
    return (three + words[3]) & _MASK, second & _MASK


def _of_long(data: bytes) -> int:
    """Hash more than 64 bytes, in blocks of 64. The last block may overlap the one before."""
    x, y = 81 * _K2 + int.from_bytes(data[:8], "little"), 81 * _K1 + 113
    z, v, w = _fold(y * _K2 + 113) * _K2, (0, 0), (0, 0)
    factor, weight, last = _K1, 1, len(data) - 64
    for at in [*range(0, last, 64), last]:
        if at == last:
            factor, weight, spare = _K1 + 2 * (z & 0xFF), 9, w[0] + (len(data) - 1) % 64
            v, w = (v[0] + spare, v[1]), (v[0] + 2 * spare, w[1])
        words = struct.unpack_from("<8Q", data, at)
        x = _rotate(x + y + v[0] + words[1], 37) * factor ^ w[1] * weight
        y = _rotate(y + v[1] + words[6], 42) * factor + v[0] * weight + words[5]
        z = _rotate(z + w[0], 33) * factor
        v = _absorb_half(words[:4], v[1] * factor, x + w[0])
        w = _absorb_half(words[4:], z + w[1], y + words[2])
        x, z = z, x
    left = _mix(v[0], w[0], factor) + _fold(y) * _K0 + z
    return _mix(left, _mix(v[1], w[1], factor) + x, factor)
