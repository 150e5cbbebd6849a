"""Sound files for tests, and what soundfile makes of them."""

import io

import numpy as np
import soundfile


def sound(frames, rate=8000, format="FLAC", subtype=None, channels=1, seed=0):
    """Return a tone with bursts of noise, so that no two stretches are alike."""
    t, rng = np.arange(frames)[:, None], np.random.default_rng(seed)
    noise = 0.05 * rng.normal(size=(frames, channels)) * (t // 3000 % 2 == 0)
    samples = 0.3 * np.sin(t * 0.05 + seed) + noise
    soundfile.write(out := io.BytesIO(), samples, rate, subtype, format=format)
    return out.getvalue()


def samples(encoded):
    return soundfile.read(io.BytesIO(encoded), dtype="float32")[0]
